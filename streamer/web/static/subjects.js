// Builds the subjects from the status, sorts them by urgency, and renders their list.

/**
 * @typedef {object} Subject - A segment, the aggregate of all models, or the population.
 * @property {string} key - Identifies it in the URL.
 * @property {Object<string, string>} labels
 * @property {[string, string][]} nameParts - The label prefix and the value of each part of `name`.
 * @property {string} name
 * @property {object} [segment] - Its element of `status.segments`. An aggregate and the population have none.
 * @property {object[]} verdicts - One for each monitored metric.
 * @property {object[]} firingVerdicts - Those with an open incident, most severe first.
 * @property {object[]} incidents - Those of all metrics, latest first.
 * @property {string} colorClass - The element of STATUS_COLOR_CLASSES for its most severe verdict.
 * @property {boolean} isSilent - Whether it has no verdict, and no recent lists.
 * @property {boolean} isRedundant - Whether it is an aggregate of only one model, with no incident.
 */

const ALL_MODELS = "*";
const STATUS_COLOR_CLASSES = ["danger", "warning", "success", "unknown"]; // most urgent first
const NO_RECENT_LISTS = "no_recent_lists";
const NO_VERDICT_REASONS = {
  learning: "still learning the baseline",
  thin_traffic: "too few visits",
  [NO_RECENT_LISTS]: "no recent lists",
  stalled: "interactions have stalled",
  gone: "the segment no longer exists",
};
const MIN_DISPLAYED_DEVIATION = 0.0005; // A smaller one would round to 0.0%.

const formatSeverity = (severity) => (severity === "page" ? "critical" : "warning");
const getSeverityColorClass = (severity) => (severity === "page" ? "danger" : "warning");
const getVerdictColorClass = (verdict) =>
  verdict?.drift ? getSeverityColorClass(verdict.severity) : verdict?.drift === 0 ? "success" : "unknown";
const isEmptyListIncident = (metricName, direction) => metricName === EMPTY_SHARE && direction > 0;
const hasEmptyListIncident = (verdict) => isEmptyListIncident(verdict.metric, verdict.drift);

/** Returns a name for an incident that means that users get no items, and null for any other incident. */
function nameOutage({ metric, direction }) {
  if (isEmptyListIncident(metric, direction)) return "empty lists";
  return metric === TRAFFIC ? "stopped traffic" : null;
}

/** Returns { name, side, value } for the `drift_floor` or `drift_ceiling` that `incident` violates, or else null. */
function getIncidentBound({ floor, ceiling } = {}) {
  if (floor != null) return { name: "floor", side: "below", value: floor };
  return ceiling == null ? null : { name: "ceiling", side: "above", value: ceiling };
}

const getViolatedBound = (verdict) => (verdict.drift ? getIncidentBound(verdict.incidents.at(-1)) : null);

/** The deviation is relative to the violated bound if there is one, and else to the expected value. */
function computeRelativeDeviation(verdict) {
  const baseline = getViolatedBound(verdict)?.value ?? verdict.expected;
  return verdict.value != null && baseline ? (verdict.value - baseline) / Math.abs(baseline) : null;
}

/** Returns text such as "down 31%". The expected `empty_share` is often 0, so its text has the value instead. */
function describeDeviation(verdict) {
  const bound = getViolatedBound(verdict);
  if (bound) return `${bound.side} its ${bound.name} of ${formatNumber(bound.value)}`;
  if (hasEmptyListIncident(verdict)) return `up, at ${formatPercent(verdict.value)}`;
  const direction = verdict.drift < 0 ? "down" : "up";
  const magnitude = Math.abs(computeRelativeDeviation(verdict));
  return magnitude >= MIN_DISPLAYED_DEVIATION
    ? `${direction} ${formatPercent(magnitude, magnitude < 0.01 ? 1 : 0)}`
    : direction;
}

/** Returns a function from labels to `Subject.nameParts`. It omits a label that is "unknown" in all `segments`. */
function makeNamePartsGetter(segments) {
  const unusedLabels = Object.keys(segments[0]?.labels ?? {}).filter((name) =>
    segments.every(({ labels }) => labels[name] === "unknown"),
  );
  return (labels) => {
    const nameParts = Object.entries(labels).flatMap(([name, value]) => {
      if (name === "model" && value === ALL_MODELS) return [["", "all models"]];
      if (value === ALL_MODELS && !segments.some((segment) => segment.labels[name] === value))
        return [["", `any ${name}`]];
      return unusedLabels.includes(name) ? [] : [[`${name} `, value]];
    });
    return nameParts.length ? nameParts : [["", "all lists"]];
  };
}

const joinNameParts = (nameParts) => nameParts.map((part) => part.join("")).join(" · ");
const createSubjectName = ({ nameParts }) =>
  createHtml(
    "span",
    { class: "subject-name" },
    nameParts.map(([prefix, value], index) => [
      index > 0 && " · ",
      createHtml(
        "span",
        {},
        createMutedText(prefix),
        createHtml("bdi", {}, prefix || index ? value : capitalize(value)),
      ),
    ]),
  );
const createSubjectLink = (view, subject, content = createSubjectName(subject)) =>
  createHtml("a", { href: formatSubjectUrl(view, subject.key) }, content);

/** Returns whether `otherLabels` has the same value for each of `labels` other than `ignoredLabel`. */
const matchesLabels = (labels, otherLabels, ignoredLabel = null) =>
  Object.keys(labels).every((name) => name === ignoredLabel || labels[name] === otherLabels[name]);

/** Returns whether the subject `aggregate` counts the lists of the segment with `labels`. */
const coversLabels = (aggregate, labels) =>
  Object.entries(aggregate.labels).every(([name, value]) => value === ALL_MODELS || value === labels[name]);

/** @returns {Subject[]} Most urgent first. */
function buildSubjects(status, getNameParts) {
  const subjectsByKey = new Map();
  const ensureSubject = (labels, key = makeSubjectKey(labels), nameParts = getNameParts(labels)) => {
    if (!subjectsByKey.has(key))
      subjectsByKey.set(key, { key, nameParts, name: joinNameParts(nameParts), labels, verdicts: [] });
    return subjectsByKey.get(key);
  };
  for (const segment of status.segments) ensureSubject(segment.labels).segment = segment;
  for (const verdict of status.verdicts) ensureSubject(verdict.labels).verdicts.push(verdict);
  if (status.population) ensureSubject({}, POPULATION, [["", POPULATION]]).verdicts.push(status.population);

  const getUrgencyIndex = (verdict) => STATUS_COLOR_CLASSES.indexOf(getVerdictColorClass(verdict));
  for (const subject of subjectsByKey.values()) {
    subject.firingVerdicts = subject.verdicts
      .filter((verdict) => verdict.drift)
      // Empty lists also lower `list_length`, so they come first among incidents of one severity.
      .sort((a, b) => getUrgencyIndex(a) - getUrgencyIndex(b) || hasEmptyListIncident(b) - hasEmptyListIncident(a));
    const colorClasses = subject.verdicts.map(getVerdictColorClass);
    subject.colorClass = STATUS_COLOR_CLASSES.find((colorClass) => colorClasses.includes(colorClass)) ?? "unknown";
    // After a day without lists, the reason of a verdict becomes `thin_traffic`.
    const hasEmptyWindows = subject.segment != null && !sum(Object.values(subject.segment.window_lists));
    subject.isSilent =
      subject.colorClass === "unknown" &&
      (hasEmptyWindows || subject.verdicts.some(({ reason }) => reason === NO_RECENT_LISTS));
    subject.incidents = subject.verdicts
      .flatMap(({ metric, incidents }) =>
        incidents.map((incident) => ({ ...incident, metric, key: `${metric}-${incident.start}` })),
      )
      .sort((a, b) => b.start - a.start);
    subject.isRedundant =
      subject.labels.model === ALL_MODELS &&
      !subject.incidents.length &&
      status.segments.filter(({ labels }) => coversLabels(subject, labels)).length === 1;
  }
  return [...subjectsByKey.values()].sort(compareUrgency);
}

/** Orders by severity, then segments before aggregates before the population, then by descending deviation. */
function compareUrgency(a, b) {
  const measureDeviation = (verdict) =>
    hasEmptyListIncident(verdict) ? verdict.value : Math.abs(computeRelativeDeviation(verdict));
  const makeSortKey = (subject) => [
    // "success" and "unknown" are equal, so that subjects with no incident keep a stable order.
    Math.min(STATUS_COLOR_CLASSES.indexOf(subject.colorClass), STATUS_COLOR_CLASSES.indexOf("success")),
    subject.key === POPULATION ? 2 : subject.segment ? 0 : 1,
    subject.firingVerdicts.length ? -measureDeviation(subject.firingVerdicts[0]) : 0,
  ];
  const sortKeyB = makeSortKey(b);
  const differences = makeSortKey(a).map((value, index) => value - sortKeyB[index]);
  return differences.find(Boolean) ?? 0;
}

/** Returns the short form of `describeDeviation`, such as "−31%". */
function abbreviateDeviation(verdict) {
  if (hasEmptyListIncident(verdict)) return `${formatPercent(verdict.value)} empty`;
  if (verdict.metric === TRAFFIC) return "stopped";
  return getViolatedBound(verdict)?.name ?? formatPercent(computeRelativeDeviation(verdict), 0, "+");
}

function renderSubjectList(view) {
  const links = view.subjects
    .filter((subject) => !subject.isRedundant && view.matchesFilter(subject))
    .map((subject) => {
      const [verdict] = subject.firingVerdicts;
      const ariaCurrent = subject === view.selectedSubject ? "true" : null;
      const showsIncidentCount = !verdict && !view.isLive && subject.incidents.length > 0;
      return createHtml(
        "a",
        { href: formatSubjectUrl(view, subject.key), "aria-current": ariaCurrent, "data-key": subject.key },
        createStatusDot(subject.colorClass),
        createSubjectName(subject),
        verdict &&
          createColoredText(
            subject.colorClass,
            abbreviateDeviation(verdict),
            createHtml("small", {}, formatSeverity(verdict.severity)),
          ),
        subject.isSilent && createHtml("small", { class: "muted" }, NO_VERDICT_REASONS[NO_RECENT_LISTS]),
        showsIncidentCount &&
          createHtml("small", { class: "muted" }, formatCount(subject.incidents.length, "incident")),
      );
    });
  setChildrenById("segments", links.length ? links : createHtml("p", { class: "muted" }, "No segment matches."));
}
