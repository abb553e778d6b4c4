// The status banner: the most urgent problem now or, if the data is stale, at the time of the last report.
// A summary is { colorClass, headline, details }. `verb` is "is", or "was" if the data is stale.

const MAX_BANNER_ITEMS = 5;

const toPlural = (verb) => (verb === "is" ? "are" : "were");
const toPerfectAuxiliary = (verb) => (verb === "is" ? "has" : "had");

function describeFiringSubject(subject, verb) {
  const [verdict] = subject.firingVerdicts;
  if (subject.key === POPULATION)
    return `The number of users ${verb} ${describeDeviation(verdict)}, which moves every model's novelty`;
  if (hasEmptyListIncident(verdict))
    return `${formatPercent(verdict.value)} of lists ${toPlural(verb)} empty in ${subject.name}`;
  if (verdict.metric === TRAFFIC) return `Traffic ${toPerfectAuxiliary(verb)} stopped in ${subject.name}`;
  return `${formatMetricName(verdict.metric)} ${verb} ${describeDeviation(verdict)} in ${subject.name}`;
}

/** Describes the value, start and main cause of the subject's most severe incident, and names its other incidents. */
function describeOpenIncidents(subject, clock, verb) {
  const [verdict, ...otherVerdicts] = subject.firingVerdicts;
  const incident = verdict.incidents.at(-1);
  const formatValue = makeFormatter([verdict.value, verdict.expected]);
  const expectedText = getIncidentBound(incident) ? "" : ` against an expected ${formatValue(verdict.expected)}`;
  const unitText = verdict.metric === TRAFFIC ? " lists per minute" : "";
  const startText = `since ${formatTimestamp(incident.start)} UTC (${formatDuration(clock - incident.start)})`;
  const [mainContribution] = listContributions(incident, verdict.metric).sort(
    (a, b) => verdict.drift * (b.value - a.value),
  );
  const causeText = mainContribution ? ` Main cause: ${mainContribution.name.toLowerCase()}.` : "";
  const otherTexts = otherVerdicts.map(
    (other) =>
      ` ${formatMetricName(other.metric)} ${verb} ${describeDeviation(other)} (${formatSeverity(other.severity)}).`,
  );
  return `${capitalize(formatSeverity(verdict.severity))}: ${formatValue(verdict.value)}${unitText}${expectedText}, ${startText}.${causeText}${otherTexts.join("")}`;
}

/** Segments that drift in the same metric with the same severity are named by the labels that they share. */
function summarizeDrift(firingSubjects, { status, getNameParts }, verb) {
  const [mostUrgent] = firingSubjects;
  const { colorClass } = mostUrgent;
  const { metric } = mostUrgent.firingVerdicts[0];
  const description = describeFiringSubject(mostUrgent, verb);
  const details = describeOpenIncidents(mostUrgent, status.clock, verb);
  const similarSubjects = firingSubjects.filter(
    (subject) => subject.segment && subject.colorClass === colorClass && subject.firingVerdicts[0].metric === metric,
  );
  if (similarSubjects.length < 2 || !mostUrgent.segment) return { colorClass, headline: description, details };
  const sharedLabels = Object.entries(mostUrgent.labels).filter(([name, value]) =>
    similarSubjects.every(({ labels }) => labels[name] === value),
  );
  const sharedName = joinNameParts(getNameParts(Object.fromEntries(sharedLabels)));
  const hasSharedName = sharedName !== joinNameParts(getNameParts({}));
  const scope = formatCount(similarSubjects.length, "segment") + (hasSharedName ? ` of ${sharedName}` : "");
  const headline = hasEmptyListIncident(mostUrgent.firingVerdicts[0])
    ? `Lists ${toPlural(verb)} empty in ${scope}`
    : `${formatMetricName(metric)} ${toPerfectAuxiliary(verb)} drifted in ${scope}`;
  return { colorClass, headline, details: `${description}. ${details}` };
}

/**
 * Returns the subjects in which no model has recent lists, although one had within the last day.
 * A model that has handed its traffic over to another is not among them.
 */
function listSilentGroups(subjects) {
  const hasNoRecentLists = ({ verdicts }) => verdicts.some(({ reason }) => reason === NO_RECENT_LISTS);
  const silentSegments = subjects.filter((subject) => subject.segment && hasNoRecentLists(subject));
  return subjects.filter(
    (subject) =>
      findVerdict(subject, TRAFFIC)?.reason === NO_RECENT_LISTS &&
      silentSegments.some(({ labels }) => coversLabels(subject, labels)),
  );
}

function summarizeNoDrift({ subjects, isLive }) {
  const makeUnknownSummary = (headline, details) => ({ colorClass: "unknown", headline, details });
  const segments = subjects.filter((subject) => subject.segment);
  if (!segments.length)
    return makeUnknownSummary(isLive ? "No lists have been scored yet" : "No lists were scored", "");
  const undecidedSegments = segments.filter((subject) => subject.colorClass === "unknown");
  const reasons = new Set(
    undecidedSegments.flatMap((subject) => NO_VERDICT_REASONS[subject.verdicts[0]?.reason] ?? []),
  );
  const reasonText = [...reasons].join("; ") || "no monitored metric has a value";
  if (subjects.every((subject) => subject.key === POPULATION || subject.colorClass === "unknown")) {
    if (!isLive)
      return makeUnknownSummary("No alert was raised", `Drift was undetermined at the end of the log: ${reasonText}.`);
    return makeUnknownSummary("Drift is undetermined", `${capitalize(reasonText)}.`);
  }
  const undecidedText = undecidedSegments.length
    ? ` Undetermined for ${formatInteger(undecidedSegments.length)}: ${reasonText}.`
    : "";
  const details = `${formatCount(segments.length - undecidedSegments.length, "segment")} within the expected band.${undecidedText}`;
  const [silentGroup, ...otherSilentGroups] = listSilentGroups(subjects);
  if (!silentGroup) return { colorClass: "success", headline: "No drift", details };
  const othersText = otherSilentGroups.length ? ` and ${formatInteger(otherSilentGroups.length)} more` : "";
  return makeUnknownSummary(`No recent lists in ${silentGroup.name}${othersText}`, details);
}

/** Only a standalone report has `alerts`, which counts the `firing` lines of --alerts. Returns "" if there are none. */
function describeAlertCounts({ alerts: { page: criticalCount = 0, notice: warningCount = 0 } = {} }) {
  const totalCount = criticalCount + warningCount;
  if (!totalCount) return "";
  return `${formatCount(totalCount, "alert")}: ${formatInteger(criticalCount)} critical and ${formatCount(warningCount, "warning")}`;
}

/** Returns text such as ", including empty lists" if any of `incidents` is an outage, and else "". */
function describeOutages(incidents) {
  const names = [...new Set(incidents.map(nameOutage).filter(Boolean))].sort();
  return names.length ? `, including ${names.join(" and ")}` : "";
}

/** Returns { headline, details } if the data is stale, and else null. */
function describeStaleness({ status, isDisconnected }) {
  const clockText = status.clock == null ? null : `${formatTimestamp(status.clock)} UTC`;
  if (isDisconnected)
    return {
      headline: "The worker does not respond",
      details: clockText ? `The metric values were last updated at ${clockText}.` : "",
    };
  if (status.problem) {
    const headline = clockText ? `The metric values were last updated at ${clockText}` : "The worker is not ready";
    return { headline, details: `${capitalize(status.problem)}.` };
  }
  if (status.catching_up && clockText)
    return { headline: `The worker is catching up, and has reached ${clockText}`, details: "" };
  return null;
}

/**
 * Lists the firing subjects after the most urgent one, and the failed checks.
 * A standalone report with alerts instead lists every subject that had an incident.
 */
function createBannerItems(view, firingSubjects, verb) {
  const createItem = (colorClass, ...content) =>
    createHtml("li", {}, createStatusDot(colorClass), createHtml("span", {}, content));
  const hadCriticalIncident = ({ incidents }) => incidents.some(({ severity }) => severity === "page");
  const createHistoryItem = (subject) => {
    const text = `${capitalize(subject.name)}: ${formatCount(subject.incidents.length, "incident")}`;
    const link = createSubjectLink(view, subject, text + describeOutages(subject.incidents));
    return createItem(hadCriticalIncident(subject) ? "danger" : "warning", link);
  };
  const createFiringItem = (subject) => {
    const severityText = capitalize(formatSeverity(subject.firingVerdicts[0].severity));
    const text = `${severityText}: ${describeFiringSubject(subject, verb)}`;
    return createItem(subject.colorClass, createSubjectLink(view, subject, text));
  };
  const items = describeAlertCounts(view.status)
    ? view.subjects
        .filter(({ incidents }) => incidents.length)
        .sort((a, b) => hadCriticalIncident(b) - hadCriticalIncident(a))
        .map(createHistoryItem)
    : firingSubjects.slice(1).map(createFiringItem);
  const omittedCount = items.length > MAX_BANNER_ITEMS ? items.splice(MAX_BANNER_ITEMS - 1).length : 0;
  const alertCount = sum(Object.values(view.status.alerts ?? {}));
  const escalatedCount = alertCount - sum(view.subjects.map(({ incidents }) => incidents.length));
  return [
    items,
    omittedCount > 0 && createItem("unknown", `${omittedCount} more are among the segments below.`),
    escalatedCount > 0 &&
      createItem("unknown", `${formatCount(escalatedCount, "warning")} escalated to critical, and so alerted twice.`),
    view.status.checks.filter(({ problem }) => problem).map(({ problem }) => createItem("warning", problem)),
  ];
}

function renderStatusBanner(view) {
  const { status } = view;
  const firingSubjects = view.subjects.filter((subject) => subject.firingVerdicts.length);
  const staleness = describeStaleness(view);
  const alertCountsText = describeAlertCounts(status);
  const verb = staleness ? "was" : "is";
  let summary = firingSubjects.length ? summarizeDrift(firingSubjects, view, verb) : summarizeNoDrift(view);
  const driftText = `${summary.headline}. ${summary.details}`;
  if (staleness) {
    const lastKnownText = status.segments.length ? ` At that time: ${driftText}` : "";
    summary = { colorClass: "warning", headline: staleness.headline, details: staleness.details + lastKnownText };
  } else if (alertCountsText) {
    const details = firingSubjects.length
      ? `Open at the end of the log: ${driftText}`
      : "All were resolved by the end of the log.";
    const headline = alertCountsText + describeOutages(view.subjects.flatMap(({ incidents }) => incidents));
    summary = { colorClass: status.alerts.page ? "danger" : "warning", headline, details };
  } else if (!firingSubjects.length && status.checks.some(({ problem }) => problem)) {
    summary = { colorClass: "warning", headline: "Check the input", details: driftText };
  }
  document.title = `${summary.headline} · streamer`;
  document.body.classList.toggle("stale", staleness != null);
  document.getElementById("status-banner").className = summary.colorClass;
  setChildrenById(
    "status-banner",
    createHtml("h1", {}, summary.headline),
    createHtml("p", {}, summary.details),
    createHtml("ul", {}, createBannerItems(view, firingSubjects, verb)),
  );
}
