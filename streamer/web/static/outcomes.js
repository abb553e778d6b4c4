// The section "Outcomes by kind".

// Each kind is also a color class.
const OUTCOME_KIND_DESCRIPTIONS = {
  discovery: "new to the user, and in the long tail",
  popular: "new to the user, and among the most popular fifth",
  familiar: "the user had interacted with it",
};
const OUTCOME_KINDS = Object.keys(OUTCOME_KIND_DESCRIPTIONS);

/** Returns a row for each outcome of the subject's segment. `counts` is in the order of OUTCOME_KINDS. */
function buildOutcomeRows(subject) {
  const { outcomes: allSums, lists: listCount } = subject.segment;
  return [...new Set(allSums.map(({ outcome }) => outcome))].map((outcome) => {
    const outcomeSums = allSums.filter((sums) => sums.outcome === outcome);
    const counts = OUTCOME_KINDS.map((kind) => outcomeSums.find((sums) => sums.kind === kind).outcomes);
    const totalValue = sum(outcomeSums.map(({ value }) => value));
    return { subject, outcome, listCount, counts, rate: sum(counts) / listCount, totalValue };
  });
}

function renderOutcomes(view) {
  const { status, subjects, matchesFilter } = view;
  const rows = subjects
    .filter(
      (subject) => subject.segment && matchesFilter(subject) && !status.shadow_models.includes(subject.labels.model),
    )
    .flatMap(buildOutcomeRows)
    .sort((a, b) => a.outcome.localeCompare(b.outcome) || a.subject.key.localeCompare(b.subject.key));
  if (!rows.length) return setChildrenById("outcomes");
  const formatRate = makeFormatter(rows.map((row) => row.rate));
  const formatValuePerList = makeFormatter(rows.map((row) => row.totalValue / row.listCount));
  const hasValues = rows.some((row) => row.totalValue);
  const createRateMeter = ({ outcome, counts, listCount }) => {
    const maxRate = Math.max(...rows.filter((row) => row.outcome === outcome).map((row) => row.rate)) || 1;
    return createMeter(...OUTCOME_KINDS.map((kind, index) => [kind, counts[index] / listCount / maxRate]));
  };
  const legendEntries = OUTCOME_KINDS.map((kind) =>
    createLegendEntry(`swatch ${kind}`, `${capitalize(kind)}: ${OUTCOME_KIND_DESCRIPTIONS[kind]}`),
  );
  setChildrenById(
    "outcomes",
    createToolbar("Outcomes by kind", createMutedText(describeOverallWindow(view))),
    createWideTable(
      [
        "Segment",
        { title: "Outcome", class: "text-column" },
        "Credited",
        ...OUTCOME_KINDS.map(capitalize),
        "Per list",
        { title: "", class: "graphic-column" },
        ...(hasValues ? ["Value", "Value per list"] : []),
      ],
      rows.map((row) => [
        createSubjectLink(view, row.subject),
        row.outcome,
        formatInteger(sum(row.counts)),
        ...row.counts.map(formatInteger),
        formatRate(row.rate),
        createRateMeter(row),
        ...(hasValues ? [formatFixed(row.totalValue, 2), formatValuePerList(row.totalValue / row.listCount)] : []),
      ]),
    ),
    createHtml("div", { class: "legend" }, legendEntries),
    createHtml(
      "p",
      { class: "note" },
      "An outcome is credited to the latest list that showed its item. Credit is not cause.",
    ),
  );
}
