// The entry point. Derives the view from the data and the URL, and renders it. A live page also polls the worker.

/**
 * @typedef {object} View - All that one render needs.
 * @property {object} status - The response of api/status.
 * @property {?{traces: object[], details: object[]}} plots - The responses of api/traces and api/details.
 * @property {boolean} isLive - False in a standalone report, which has no worker.
 * @property {boolean} isDisconnected - Whether the latest request for the status failed.
 * @property {Object<string, string>} params - The result of `parseUrlParams`.
 * @property {string[]} urlErrors - A message for each value in the URL that does not exist.
 * @property {Subject[]} subjects - Most urgent first.
 * @property {Map<string, Subject>} subjectsByKey
 * @property {(labels: object) => [string, string][]} getNameParts
 * @property {(subject: Subject) => boolean} matchesFilter
 * @property {string} windowName - The window of the tables.
 * @property {Subject} [selectedSubject] - If there is none, the remaining properties are undefined.
 * @property {?Subject} [comparedSubject] - Plotted beside the selected subject.
 * @property {?object} [incident] - The incident whose cause is shown.
 * @property {string} [metricName] - The metric of the main chart.
 * @property {string} [range] - The name of the charts' time range.
 */

const POLL_INTERVAL_MS = 5 * SECOND_MS;
const REQUEST_TIMEOUT_MS = 25 * SECOND_MS;
const CHANGE_TIMEOUT_MS = 60 * SECOND_MS; // The worker confirms an acceptance only once it has saved its state.
const SECTION_RENDERERS = [
  renderStatusBanner,
  renderSubjectList,
  renderDetail,
  renderSideBySide,
  renderTradeOff,
  renderDifferences,
  renderOutcomes,
  renderItemGroups,
  renderChecks,
];
const initialData = JSON.parse(document.getElementById("initial-data").textContent);
const filterInput = document.getElementById("filter");
const dataState = {
  status: initialData.status,
  plots: initialData.plots,
  isLive: initialData.plots == null,
  isDisconnected: false,
};
let currentView = null;
let requestedPlotsKey = null; // the result of `makePlotsKey` at the latest request; null forces a new request

/**
 * A value in `params` that does not exist is reported in `urlErrors`. A segment that does not exist selects nothing,
 * and any other such value falls back to its default.
 * @returns {View}
 */
function buildView(params) {
  const { status, isLive } = dataState;
  const getNameParts = makeNamePartsGetter(status.segments);
  const subjects = buildSubjects(status, getNameParts);
  const subjectsByKey = new Map(subjects.map((subject) => [subject.key, subject]));
  const urlErrors = [];
  const filterTerms = (params.filter ?? "").toLowerCase().split(/\s+/);
  const matchesFilter = ({ name }) => filterTerms.every((term) => name.toLowerCase().includes(term));
  const view = { ...dataState, params, getNameParts, subjects, subjectsByKey, urlErrors, matchesFilter };

  const resolveParam = (name, allowedValues, defaultValue) => {
    if (allowedValues.includes(params[name])) return params[name];
    if (params[name]) urlErrors.push(`The URL names the ${name} ${params[name]}, which does not exist.`);
    return defaultValue;
  };
  const resolveSubject = (key) => {
    if (key && !subjectsByKey.has(key)) {
      const name = [...new URLSearchParams(key)].map((label) => label.join(" ").trim()).join(" · ");
      urlErrors.push(`There is no segment ${name}. It may have been removed, or may not have served a list yet.`);
    }
    return subjectsByKey.get(key);
  };

  // A standalone report with no open incident defaults to a segment that had one.
  const prefersPastIncident = !isLive && !subjects[0]?.firingVerdicts.length;
  const defaultSubject =
    subjects.find(({ segment, incidents }) => prefersPastIncident && segment && incidents.length) ?? subjects[0];
  const selectedKey = params.segment && dropTargetLabels(params.segment, subjectsByKey);
  view.selectedSubject = selectedKey ? resolveSubject(selectedKey) : defaultSubject;
  view.windowName = resolveParam("window", listWindows(status), getDefaultWindow(view));
  if (!view.selectedSubject) return view;

  const comparedSubject = resolveSubject(params.beside);
  const isComparable = comparedSubject !== view.selectedSubject && view.selectedSubject.key !== POPULATION;
  view.comparedSubject = isComparable ? comparedSubject : null;
  view.incident = selectIncident(view);
  const metricNames = listPlottableMetrics(status, view.selectedSubject);
  const defaultMetricName = metricNames.find((name) => name === view.incident?.metric) ?? metricNames[0];
  view.metricName = resolveParam("metric", metricNames, defaultMetricName);
  view.range = resolveParam("range", [...Object.keys(status.ranges), FULL_RANGE], getDefaultRange(view));
  return view;
}

/**
 * An alert's link also has the labels that Prometheus has added, such as `namespace`.
 * Returns the key of the subject that `key` names without those, or `key` itself if there is none.
 */
function dropTargetLabels(key, subjectsByKey) {
  if (subjectsByKey.has(key)) return key;
  const labelNames = new Set([...subjectsByKey.values()].flatMap(({ labels }) => Object.keys(labels)));
  const segmentKey = makeSubjectKey([...new URLSearchParams(key)].filter(([name]) => labelNames.has(name)));
  return subjectsByKey.has(segmentKey) ? segmentKey : key;
}

function renderPage() {
  currentView = buildView(parseUrlParams());
  const { status, isLive, params } = currentView;
  const focusedSubjectKey = document.activeElement?.dataset.key;
  const clockText = status.clock != null && new Date(status.clock).toISOString().slice(0, 19).replace("T", " ");
  setChildrenById("clock", clockText && `${isLive ? "Metric values as of" : "Replay up to"} ${clockText} UTC`);
  if (filterInput.value !== (params.filter ?? "")) filterInput.value = params.filter ?? "";
  for (const renderSection of SECTION_RENDERERS) renderSection(currentView);
  drawAllPlots();
  // Keep the focus on the same subject when the order of the list changes.
  if (focusedSubjectKey)
    document.querySelector(`[data-key="${CSS.escape(focusedSubjectKey)}"]`)?.focus({ preventScroll: true });
  if (isLive && requestedPlotsKey !== makePlotsKey()) loadPlots();
}

/** Merges `changes` into the URL, and renders. It also pins the selected subject, so the URL reproduces the view. */
function updateParams(changes) {
  const { params, selectedSubject } = currentView;
  const fragment = formatUrlFragment({ ...params, segment: params.segment ?? selectedSubject?.key, ...changes });
  history.replaceState(null, "", fragment);
  renderPage();
}

async function fetchJson(path, options) {
  const response = await fetch(path, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Identifies the plot data that the current view needs. */
const makePlotsKey = () =>
  JSON.stringify([currentView.selectedSubject?.key, currentView.comparedSubject?.key, currentView.range]);

/** A failed or outdated response keeps the previous plots. The status banner reports a worker that is unreachable. */
async function loadPlots() {
  const plotsKey = makePlotsKey();
  requestedPlotsKey = plotsKey;
  const subjects = [currentView.selectedSubject, currentView.comparedSubject].filter(Boolean);
  const loadEndpoint = async (endpoint, extraQuery) => {
    const requests = subjects.map(({ labels }) =>
      fetchJson(`api/${endpoint}?${new URLSearchParams({ ...labels, ...extraQuery })}`),
    );
    const responses = await Promise.all(requests).catch(() => null);
    if (!responses || plotsKey !== makePlotsKey()) return;
    dataState.plots = { traces: [], details: [], ...dataState.plots, [endpoint]: responses.flat() };
    renderPage();
  };
  await Promise.all([
    loadEndpoint("traces"),
    loadEndpoint("details", { [`${VIEW_PARAM_PREFIX}range`]: currentView.range }),
  ]);
}

/** Renders without waiting for the plots, which need the engine's thread and so are slow on a busy worker. */
async function refreshStatus() {
  const status = await fetchJson("api/status").catch(() => null);
  dataState.status = status ?? dataState.status;
  dataState.isDisconnected = !status;
  if (status && !document.hidden) requestedPlotsKey = null;
  renderPage();
}

async function pollStatus() {
  try {
    await refreshStatus();
  } finally {
    setTimeout(pollStatus, POLL_INTERVAL_MS);
  }
}

filterInput.addEventListener("input", () => updateParams({ filter: filterInput.value }));
addEventListener("resize", drawAllPlots);
addEventListener("hashchange", () => {
  renderPage();
  const segmentBrowser = document.getElementById("segment-browser");
  const { top } = segmentBrowser.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) segmentBrowser.scrollIntoView();
});
if (dataState.isLive) {
  document.getElementById("links").hidden = false;
  document.addEventListener("visibilitychange", () => document.hidden || refreshStatus());
  setTimeout(pollStatus, POLL_INTERVAL_MS);
} else {
  document.getElementById("status-banner").after(document.getElementById("side-by-side"));
}
renderPage();
