// The sections "Segments side by side" and "Input health".

const OVERALL_WINDOW = "overall";
const MAX_FALLBACK_COLUMNS = 8;

/** Returns the headline metrics that have a value or, if none has, the first metrics that do. */
function listHeadlineMetrics({ headline, segments }) {
  const names = headline.filter((name) => segments.some(({ means }) => name in means));
  return names.length ? names : Object.keys(segments[0].means).slice(0, MAX_FALLBACK_COLUMNS);
}

const listWindows = ({ segments }) => [...Object.keys(segments[0]?.windows ?? {}), OVERALL_WINDOW];

/** Returns the shortest window with lists. A standalone report shows the overall means, like the printed summary. */
function getDefaultWindow({ status, isLive }) {
  if (!isLive) return OVERALL_WINDOW;
  return (
    listWindows(status).find((name) => status.segments.some((segment) => segment.window_lists[name])) ?? OVERALL_WINDOW
  );
}

/** `columns` are metric names or "lists". The view parameter `sort` is one of them, prefixed with "-" if descending. */
function createSegmentTable(view, windowName, columns) {
  const { sort = "" } = view.params;
  const rows = view.subjects
    .filter((subject) => subject.segment && view.matchesFilter(subject))
    .map((subject) => {
      const { means, lists, windows, window_lists: windowLists } = subject.segment;
      const values =
        windowName === OVERALL_WINDOW
          ? { ...means, lists }
          : { ...windows[windowName], lists: windowLists[windowName] };
      return { subject, values };
    });
  const sortSign = sort.startsWith("-") ? -1 : 1;
  const sortColumn = sort.replace("-", "");
  const getSortKey = ({ values }) => (values[sortColumn] == null ? Number.MAX_VALUE : sortSign * values[sortColumn]);
  rows.sort((a, b) => getSortKey(a) - getSortKey(b));
  const columnSpecs = columns.map((column) => ({
    title: formatMetricName(column),
    sort: column === sortColumn ? (sortSign < 0 ? "descending" : "ascending") : null,
    header: createHtml(
      "button",
      { click: () => updateParams({ sort: sort === `-${column}` ? column : `-${column}` }) },
      formatMetricName(column),
    ),
  }));
  const formatters = columns.map((column) => {
    const decimals = Math.max(
      chooseDecimals(rows.map(({ values }) => values[column])),
      view.isLive ? 0 : SUMMARY_DECIMALS,
    );
    return column === "lists" ? formatInteger : (value) => formatFixed(value, decimals);
  });
  return [
    createWideTable(
      ["Segment", ...columnSpecs],
      rows.map(({ subject, values }) => [
        createSubjectLink(view, subject),
        ...columns.map((column, index) => formatters[index](values[column])),
      ]),
    ),
    createGlossary(columns, view.status),
  ];
}

const describeOverallWindow = ({ isLive }) => (isLive ? "since the state began" : "over the whole log");

function renderSideBySide(view) {
  const { status, windowName } = view;
  if (!status.segments.length) return setChildrenById("side-by-side");
  const exposureMetrics = Object.keys(status.metrics).filter((name) => status.metrics[name].is_exposure);
  // Exposure metrics exist only within windows, so the longest window replaces the overall one.
  const exposureWindow = windowName === OVERALL_WINDOW ? listWindows(status).at(-2) : windowName;
  const hasExposure = status.segments.some(({ windows }) =>
    exposureMetrics.some((name) => name in windows[exposureWindow]),
  );
  setChildrenById(
    "side-by-side",
    createToolbar(
      "Segments side by side",
      createMutedText(windowName === OVERALL_WINDOW ? describeOverallWindow(view) : `within the last ${windowName}`),
      createButtonGroup("Window", listWindows(status), windowName, (name) => updateParams({ window: name })),
    ),
    createHtml(
      "div",
      { id: "headline-metrics" },
      createSegmentTable(view, windowName, ["lists", ...listHeadlineMetrics(status)]),
    ),
    hasExposure &&
      createHtml(
        "div",
        { id: "exposure-metrics" },
        createHtml("h3", {}, "Exposure ", createMutedText(`within the last ${exposureWindow}`)),
        createSegmentTable(view, exposureWindow, exposureMetrics),
      ),
  );
}

function renderChecks({ status }) {
  if (!status.checks.length) return setChildrenById("checks");
  const createRow = ({ name, value, problem }) =>
    createHtml(
      "div",
      { class: problem && "warning", title: problem },
      createHtml("dt", {}, name),
      createHtml("dd", {}, value),
    );
  const groups = [...new Set(status.checks.map((check) => check.group))].map((group) => {
    const rows = status.checks.filter((check) => check.group === group).map(createRow);
    return createHtml("div", {}, createHtml("h3", {}, group), createHtml("dl", {}, rows));
  });
  setChildrenById("checks", createToolbar("Input health"), createHtml("div", { class: "check-groups" }, groups));
}
