// The section "Exposure by group". A group is the items with one value of an item label.

const ALL_TIME_GROUP_WINDOW = "all";
const GROUP_COLUMNS = {
  exposure_share: {
    title: "Exposure",
    description: "The group's share of the listed items. Far above its share of interactions, it is overexposed.",
  },
  interaction_share: { title: "Interactions", description: "Its share of all interactions on the site." },
  relevant_share: { title: "Relevant", description: "Its share of the listed items that were relevant." },
  novelty: {
    title: "Novelty",
    description: "The mean novelty of its listed items, in nats. Higher means less popular items.",
  },
  precision: {
    title: "Precision",
    description: "The share of its listed items that were relevant. Higher means more relevant items.",
  },
};

/** Returns the keys of GROUP_COLUMNS for which any of `groups` has a value. */
const listGroupColumns = (groups) =>
  Object.keys(GROUP_COLUMNS).filter((column) => groups.some((group) => group[column] != null));

/** All `groups` have the same item label. */
function createGroupTable(groups) {
  const columns = listGroupColumns(groups);
  const formatters = columns.map((column) =>
    column.endsWith("_share")
      ? (share) => formatPercent(share, 1)
      : makeFormatter(groups.map((group) => group[column])),
  );
  const comparedColumn = ["interaction_share", "relevant_share"].find((column) => columns.includes(column));
  const maxShare = Math.max(...groups.flatMap((group) => [group.exposure_share, group[comparedColumn] ?? 0])) || 1;
  return createHtml(
    "div",
    {},
    createWideTable(
      [
        groups[0].item_label,
        { title: "", class: "graphic-column" },
        ...columns.map((column) => GROUP_COLUMNS[column].title),
      ],
      groups.map((group) => [
        group.group,
        [
          createMeter(["primary", group.exposure_share / maxShare]),
          comparedColumn && createMeter(["unknown", group[comparedColumn] / maxShare]),
        ],
        ...columns.map((column, index) => formatters[index](group[column])),
      ]),
    ),
    createHtml(
      "div",
      { class: "legend" },
      createLegendEntry("swatch primary", "Exposure"),
      comparedColumn && createLegendEntry("swatch unknown", GROUP_COLUMNS[comparedColumn].title),
    ),
  );
}

/** The worker reports groups only for the longest window and for all time. */
function renderItemGroups(view) {
  const allGroups = (view.selectedSubject && findDetails(view, view.selectedSubject)?.groups) ?? [];
  const windowedGroups = allGroups.filter((group) => group.window !== ALL_TIME_GROUP_WINDOW);
  const allTimeGroups = allGroups.filter((group) => group.window === ALL_TIME_GROUP_WINDOW);
  const groups = view.windowName !== OVERALL_WINDOW && windowedGroups.length ? windowedGroups : allTimeGroups;
  if (!groups.length) return setChildrenById("item-groups");
  const windowName = groups[0].window;
  const itemLabels = [...new Set(groups.map((group) => group.item_label))];
  const segmentOptions = view.subjects.filter(({ segment }) => segment).map(({ key, name }) => [key, name]);
  const glossaryEntries = listGroupColumns(groups)
    .map((column) => GROUP_COLUMNS[column])
    .map(({ title, description }) => createHtml("li", {}, createHtml("b", {}, title), `. ${description}`));
  setChildrenById(
    "item-groups",
    createToolbar(
      "Exposure by group",
      createMutedText(windowName === ALL_TIME_GROUP_WINDOW ? "over all time" : `within the last ${windowName}`),
      createSelect("Segment", segmentOptions, view.selectedSubject.key, (key) =>
        updateParams({ segment: key, incident: null }),
      ),
    ),
    itemLabels.map((itemLabel) => createGroupTable(groups.filter((group) => group.item_label === itemLabel))),
    createHtml("ul", { class: "glossary" }, glossaryEntries),
  );
}
