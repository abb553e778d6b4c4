// The detail pane of the selected subject: its charts, an incident's cause, its past incidents and all its metrics.

const FULL_RANGE = "all";

/** Returns the names of the selectable time ranges. A standalone report omits those that are longer than its log. */
function listRanges({ status, isLive, plots }) {
  const logDurationMs = isLive ? Infinity : status.clock - (plots.details[0]?.time[0] ?? -Infinity);
  return [...Object.keys(status.ranges).filter((name) => status.ranges[name] < logDurationMs), FULL_RANGE];
}

/**
 * Returns the shortest range that is at least twice the age of the selected incident.
 * A standalone report shows the full log unless the URL names an incident.
 */
function getDefaultRange(view) {
  const { incident, status, isLive, params } = view;
  if (!incident || !(isLive || params.incident)) return isLive ? "24h" : FULL_RANGE;
  return listRanges(view).find((name) => status.ranges[name] >= 2 * (status.clock - incident.start)) ?? FULL_RANGE;
}

/** Returns the incident in the URL, else the most severe open one, else in a standalone report the latest one. */
function selectIncident({ selectedSubject, params, isLive }) {
  const incidents = selectedSubject.incidents.filter(({ metric }) => !params.metric || metric === params.metric);
  const openIncidents = incidents.filter(({ end }) => end == null);
  return (
    incidents.find(({ key }) => key === params.incident) ??
    openIncidents.find(({ metric }) => metric === selectedSubject.firingVerdicts[0]?.metric) ??
    openIncidents[0] ??
    (isLive ? null : incidents[0])
  );
}

/** Returns the names of the metrics that can be plotted for `subject`. Those that drift monitors come first. */
function listPlottableMetrics(status, subject) {
  const monitoredNames = subject.verdicts.map(({ metric }) => metric);
  const namesWithValues = Object.keys(status.metrics).filter(
    (name) => hasMetricValue(status, subject, name) && (subject.segment || !status.metrics[name].is_exposure),
  );
  return [...new Set([...monitoredNames, ...namesWithValues])].filter((name) => name in status.metrics);
}

function createAllMetricsTable({ selectedSubject: { segment }, status, params }) {
  const windowNames = Object.keys(segment.windows);
  const selectMetric = (name) => {
    updateParams({ metric: name });
    document.getElementById(`plot-${name}`).focus();
  };
  const rows = Object.entries(status.metrics).flatMap(([name, metric]) => {
    const values = [...windowNames.map((windowName) => segment.windows[windowName][name]), segment.means[name]];
    if (values.every((value) => value == null)) return [];
    const button = createHtml("button", { class: "link", click: () => selectMetric(name) }, formatMetricName(name));
    return [
      [
        [button, createMutedText(describeMetric(metric))],
        ...values.map((value) => formatFixed(value, SUMMARY_DECIMALS)),
      ],
    ];
  });
  const saveOpenState = ({ target }) => {
    if (target.open !== Boolean(params.unfolded)) updateParams({ unfolded: target.open && "yes" });
  };
  return createHtml(
    "details",
    { open: params.unfolded ? "" : null, toggle: saveOpenState },
    createHtml("summary", {}, "All metrics"),
    createWideTable(["Metric", ...windowNames, "Overall"], rows),
  );
}

function createChartControls(view) {
  const { status, subjects, selectedSubject, comparedSubject, metricName } = view;
  const metricOptions = listPlottableMetrics(status, selectedSubject).map((name) => [name, formatMetricName(name)]);
  const comparisonOptions = subjects
    .filter((subject) => subject !== selectedSubject && subject.key !== POPULATION && !subject.isRedundant)
    .sort((a, b) => a.name.localeCompare(b.name))
    .map(({ key, name }) => [key, name]);
  return createHtml(
    "div",
    { class: "toolbar" },
    createSelect("Metric", metricOptions, metricName, (name) => updateParams({ metric: name })),
    selectedSubject.key !== POPULATION &&
      comparisonOptions.length > 0 &&
      createSelect("Beside", [["", "nothing"], ...comparisonOptions], comparedSubject?.key ?? "", (key) =>
        updateParams({ beside: key }),
      ),
    createButtonGroup("Range", listRanges(view), view.range, (range) => updateParams({ range })),
  );
}

function renderDetail(view) {
  const { status, subjects, selectedSubject: subject, incident, metricName } = view;
  document.getElementById("segment-browser").hidden = !subjects.length && !view.urlErrors.length;
  const urlErrors = view.urlErrors.map((message) =>
    createHtml("p", { class: "colored warning", role: "alert" }, message),
  );
  if (!subject) return setChildrenById("detail", urlErrors);
  const secondaryCharts = subject.verdicts
    .map((verdict) => verdict.metric)
    .filter((name) => name !== metricName && name in status.metrics)
    .map((name) => createChart(view, name));
  setChildrenById(
    "detail",
    createHtml("div", {}, urlErrors),
    createToolbar(
      createSubjectName(subject),
      subject.segment && createMutedText(formatCount(subject.segment.lists, "list")),
      createAcceptanceControls(view),
    ),
    metricName && createChartControls(view),
    metricName &&
      createHtml(
        "div",
        { class: "main-chart" },
        createChart(view, metricName),
        incident?.cause && createCausePanel(incident, status.metrics[incident.metric]?.unit),
      ),
    createHtml("div", { class: "secondary-charts" }, secondaryCharts),
    subject.incidents.some(({ end }) => end != null) && createIncidentTable(view),
    subject.segment && createAllMetricsTable(view),
  );
}
