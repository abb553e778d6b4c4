// A chart is one metric's plot with its caption and legend. This file selects the plot's lines from two sources:
// the drift trace, which has a band wherever drift had a verdict, and the means, which cover every list.

const REFERENCE_NAMES = { popular: "bestsellers", recent: "trending", random: "random" };
// One source is the main line only if it spans at least this share of the time that the other spans.
const MIN_TIME_COVERAGE = 0.9;

const hasSameLabels = (a, b) => matchesLabels(a.labels, b.labels) && matchesLabels(b.labels, a.labels);
const findDetails = ({ plots }, subject) => plots?.details.find((details) => hasSameLabels(subject, details));
const findVerdict = (subject, metricName) => subject.verdicts.find((verdict) => verdict.metric === metricName);

function hasMetricValue({ metrics, segments }, subject, metricName) {
  const { key, segment } = subject;
  if (key === POPULATION) return metricName === POPULATION;
  if (metricName === TRAFFIC) return findVerdict(subject, TRAFFIC) != null;
  // A group that spans versions or variants has only a traffic verdict, and no means.
  if (!segment && subject.verdicts.every(({ metric }) => metric === TRAFFIC)) return false;
  return metrics[metricName].is_exposure || (segment ? [segment] : segments).some(({ means }) => metricName in means);
}

/**
 * A feedback metric is shifted back by its delay, to the time of its lists. The last point of a standalone report is
 * not shifted, because all open lists settle at the end of the log.
 */
function buildMeanPoints(view, subject, metricName) {
  const { time: times = [], means = {} } = findDetails(view, subject) ?? {};
  const delayMs = view.status.delays[metricName] ?? 0;
  const edges = times.map((time, index) =>
    !view.isLive && index === times.length - 1 ? time : Math.max(time - delayMs, times[0]),
  );
  return (means[metricName] ?? [])
    .map((value, index) => ({ startTime: edges[index], time: edges[index + 1], value }))
    .filter((point) => point.startTime < point.time || point.value != null);
}

/** The last point is the current verdict, so that the line agrees with the caption. */
function buildTracePoints({ plots, status }, subject, metricName) {
  const trace = plots?.traces.find((candidate) => candidate.metric === metricName && hasSameLabels(subject, candidate));
  const points = (trace?.time ?? []).map((time, index) => ({
    time,
    value: trace.value[index],
    expected: trace.expected[index],
    low: trace.low[index],
    high: trace.high[index],
  }));
  const verdict = findVerdict(subject, metricName);
  if (!trace || verdict?.drift == null) return points;
  return [...points.filter(({ time }) => time < status.clock), { ...verdict, time: status.clock }];
}

/** Returns the time from the first to the last of `points` whose `field` has a value, or -1 if there is none. */
function measureSpanMs(points, field) {
  const times = points.filter((point) => point[field] != null).map(({ time }) => time);
  return times.length ? times.at(-1) - times[0] : -1;
}

/** @returns {Line[]} The lines of the selected subject, and of the compared one if any, after `rangeStart`. */
function buildLines(view, metricName, rangeStart) {
  const { selectedSubject, comparedSubject, status } = view;
  const clipToRange = (points) => points.filter(({ time }) => time > rangeStart && time <= status.clock);
  const buildTraceLine = (subject) => ({
    name: "Evaluated for drift",
    points: clipToRange(buildTracePoints(view, subject, metricName)),
  });
  const buildMeanLine = (subject) => {
    const points = clipToRange(buildMeanPoints(view, subject, metricName));
    if (status.metrics[metricName].is_exposure)
      return { name: `Within ${findDetails(view, subject)?.exposure_window}`, points };
    if (metricName === POPULATION) return { name: "Users", points };
    const middle = points[points.length >> 1];
    return { name: `Mean of each ${middle && formatDuration(middle.time - middle.startTime)}`, points };
  };
  const traceLine = buildTraceLine(selectedSubject);
  const meanLine = buildMeanLine(selectedSubject);
  const meanSpanMs = measureSpanMs(meanLine.points, "value");

  if (comparedSubject) {
    const buildLine =
      meanSpanMs >= MIN_TIME_COVERAGE * measureSpanMs(traceLine.points, "value") ? buildMeanLine : buildTraceLine;
    const buildLineWithoutBand = (subject, colorClass) => {
      const line = buildLine(subject);
      const points = line.points.map(({ startTime, time, value }) => ({ startTime, time, value }));
      return { colorClass, name: subject.name, note: points.length ? line.name.toLowerCase() : "no values", points };
    };
    return [
      buildLineWithoutBand(selectedSubject, "main-series"),
      buildLineWithoutBand(comparedSubject, "compared-series"),
    ];
  }
  const isCoveredByBand = measureSpanMs(traceLine.points, "low") >= MIN_TIME_COVERAGE * Math.max(meanSpanMs, 0);
  if (isCoveredByBand || !meanLine.points.length) return [{ colorClass: "main-series", ...traceLine }];
  const lines = [{ colorClass: "main-series", ...meanLine }];
  if (hasBand(traceLine)) {
    const points = traceLine.points.map((point) => (point.low == null ? { time: point.time } : point));
    lines.push({ colorClass: "trace-series", ...traceLine, points });
  }
  return lines;
}

/**
 * Returns { value, windowText, time, isVerdict } for the caption's heading, or {} if there is no value.
 * If there is a `time`, the value is also marked on the plot.
 */
function selectCaptionValue({ selectedSubject, comparedSubject, isLive, status }, metricName, mainLine, verdict) {
  if (verdict?.drift != null && !comparedSubject && (isLive || verdict.drift)) {
    return {
      value: verdict.value,
      time: status.clock,
      windowText: describeVerdictWindow(verdict, status),
      isVerdict: true,
    };
  }
  const overallMean = selectedSubject.segment?.means[metricName];
  if (!isLive && overallMean != null) return { value: overallMean, windowText: "over the whole log" };
  const lastPoint = mainLine.points.findLast(({ value }) => value != null);
  if (!lastPoint) return {};
  const { value, time, startTime } = lastPoint;
  let prefix = `${mainLine.note ?? mainLine.name.toLowerCase()} at`;
  if (metricName === POPULATION) prefix = "at";
  else if (startTime != null && !status.metrics[metricName].is_exposure)
    prefix = `over the ${formatDuration(time - startTime)} to`;
  return { value, time, windowText: `${prefix} ${formatTimestamp(time)}` };
}

function describeVerdictWindow({ value_since: windowStart }, { clock }) {
  return windowStart == null
    ? "as evaluated for drift"
    : `over the last ${formatDuration(Math.max(clock - windowStart, MINUTE_MS))}`;
}

/** The band of `traffic` only tells silence from any other rate, so its text has the expected value instead. */
function describeBand({ metric, expected, low, high }, formatValue) {
  if (metric === TRAFFIC) return `about ${formatValue(expected)}`;
  return high == null ? `at least ${formatValue(low)}` : `${formatValue(low)} to ${formatValue(high)}`;
}

function createVerdictText(verdict, captionValue, formatValue, { isLive, status, selectedSubject }) {
  if (verdict.drift == null) {
    if (!hasMetricValue(status, selectedSubject, verdict.metric))
      return createMutedText("No list has a value for it yet.");
    const prefix = isLive ? "Drift is undetermined" : "At the end, drift was undetermined";
    return createMutedText(`${prefix}: ${NO_VERDICT_REASONS[verdict.reason] ?? verdict.reason}`);
  }
  const stateText = verdict.drift ? `${describeDeviation(verdict)} (${formatSeverity(verdict.severity)})` : "normal";
  const valueText = captionValue.isVerdict
    ? ""
    : `, ${formatValue(verdict.value)} ${describeVerdictWindow(verdict, status)}`;
  const showsBand = verdict.low != null && !getViolatedBound(verdict);
  const bandText = showsBand ? `, expected ${describeBand(verdict, formatValue)}` : "";
  return [
    !isLive && createMutedText("At the end: "),
    createColoredText(getVerdictColorClass(verdict), isLive ? capitalize(stateText) : stateText),
    createMutedText(valueText, bandText),
  ];
}

/** Returns the selected subject's deploys since `startTime`. For all models together, each name has its model. */
function listDeploys(view, startTime) {
  const subject = view.selectedSubject;
  if (subject.key === POPULATION) return [];
  return (findDetails(view, subject)?.deploys ?? [])
    .filter(({ time }) => time >= startTime && time <= view.status.clock)
    .map(({ time, labels, version }) => ({
      time,
      name: subject.labels.model === ALL_MODELS ? `${labels.model} ${version}` : version,
    }));
}

function createLegend({ lines, incidents, acceptanceTimes, deploys, references, bound }) {
  const severities = new Set(incidents.map(({ severity }) => severity));
  const horizontalLines = [...references, ...(bound ? [[bound.name, bound.value]] : [])];
  return createHtml(
    "div",
    { class: "legend" },
    lines
      .filter(({ points, note }) => points.length || note)
      .map(({ colorClass, name, note }) => createLegendEntry(colorClass, name, note && ` (${note})`)),
    lines.some(hasBand) && createLegendEntry("band", "Expected band"),
    [...severities]
      .sort()
      .map((severity) =>
        createLegendEntry(`incident ${getSeverityColorClass(severity)}`, capitalize(formatSeverity(severity))),
      ),
    deploys.length > 0 && createLegendEntry("deploy", "Deploy"),
    acceptanceTimes.length > 0 && createLegendEntry("accepted", "Accepted as normal"),
    horizontalLines.length > 0 &&
      createLegendEntry(
        "reference",
        capitalize(horizontalLines.map(([name, value]) => `${name} ${formatNumber(value)}`).join(", ")),
      ),
  );
}

function createChart(view, metricName) {
  const { selectedSubject, status } = view;
  const verdict = findVerdict(selectedSubject, metricName);
  const endTime = status.clock;
  const rangeStart = endTime - (status.ranges[view.range] ?? Infinity);
  const lines = buildLines(view, metricName, rangeStart);
  const incidents = (verdict?.incidents ?? []).filter((incident) => (incident.end ?? endTime) > rangeStart);
  const dataStartTimes = [
    ...lines.flatMap(({ points: [firstPoint] }) => firstPoint?.startTime ?? firstPoint?.time ?? []),
    ...incidents.map(({ start }) => start),
  ];
  const startTime = Math.max(Math.min(...dataStartTimes, endTime - SECOND_MS), rangeStart);
  const acceptanceTimes = [
    ...incidents.filter((incident) => incident.accepted).map((incident) => incident.end),
    verdict?.accepted_at,
  ];
  const captionValue = selectCaptionValue(view, metricName, lines[0], verdict);
  const markerColorClass = captionValue.isVerdict ? getVerdictColorClass(verdict) : "primary";
  const plot = {
    metric: status.metrics[metricName],
    lines,
    startTime,
    endTime,
    incidents,
    acceptanceTimes: [...new Set(acceptanceTimes)].filter((time) => time != null && time >= startTime),
    deploys: listDeploys(view, startTime),
    references:
      metricName === "novelty"
        ? Object.entries(status.references).map(([kind, value]) => [REFERENCE_NAMES[kind], value])
        : [],
    bound: getIncidentBound(incidents.at(-1)),
    marker: captionValue.time != null && { ...captionValue, colorClass: markerColorClass },
    isLoading: !findDetails(view, selectedSubject) && view.isLive && !view.isDisconnected,
  };
  const formatValue = makeFormatter([captionValue.value, verdict?.value, verdict?.high ?? verdict?.expected]);
  const title = formatMetricName(metricName);
  const valueText = captionValue.value != null && ` ${formatValue(captionValue.value)}`;
  const verdictText = verdict
    ? createVerdictText(verdict, captionValue, formatValue, view)
    : createMutedText("This metric is not monitored for drift.");
  return createHtml(
    "figure",
    {},
    createHtml(
      "figcaption",
      {},
      createHtml("h3", {}, title, valueText, " ", createMutedText(captionValue.windowText)),
      createHtml("p", { class: "verdict" }, verdictText),
    ),
    createHtml("div", {
      class: "plot",
      id: `plot-${metricName}`,
      tabindex: 0,
      role: "group",
      "aria-label": `${title} over time. The arrow keys read its points.`,
      draw: (container) => drawPlot(container, plot),
    }),
    createLegend(plot),
    createGlossary([metricName], status),
  );
}
