// The table of each variant's differences from the control, and the scatter plot of novelty against relevance.

const MAX_DIFFERENCE_ROWS = 120;
const MAX_TRADE_OFF_VARIANTS = 8; // the number of CSS classes model-N
const RELEVANCE_METRICS = ["hit_rate", "precision", "ndcg", "recall", "serendipity"];

/** A significant difference is colored as a gain or a loss only if higher values of `metric` are better. */
function classifyDifference({ low, high }, metric) {
  const sign = low > 0 ? 1 : high < 0 ? -1 : 0;
  if (!sign) return { colorClass: "unknown", finding: "no clear difference" };
  const direction = sign > 0 ? "▲ higher" : "▼ lower";
  if (!metric?.higher_is_better) return { colorClass: "neutral", finding: direction };
  if (sign > 0) return { colorClass: "success", finding: `${direction}: better` };
  return { colorClass: "danger", finding: `${direction}: worse` };
}

/** Each interval has a separate scale, because only its position relative to zero matters. */
function createIntervalGraphic({ value, low, high }, colorClass) {
  const maxMagnitude = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const toPercent = (x) => `${50 + (47 * x) / maxMagnitude}%`;
  return createSvg(
    "svg",
    { class: `interval ${colorClass}`, "aria-hidden": true },
    createSvg("line", { class: "zero", x1: "50%", x2: "50%", y1: -4, y2: 16 }),
    createSvg("line", { x1: toPercent(low), x2: toPercent(high), y1: 6, y2: 6 }),
    createSvg("circle", { cx: toPercent(value), cy: 6, r: 3.5 }),
  );
}

/** An outcome rate has a definition and differences, but no segment has a mean for it. */
const isOutcomeRate = ({ metrics, segments }, name) => name in metrics && !segments.some(({ means }) => name in means);

function renderDifferences(view) {
  const { status, subjectsByKey, matchesFilter, params } = view;
  if (!status.differences.length) return setChildrenById("differences");
  const metricScope = params.compared === "all" ? "all" : "headline";
  const headlineMetrics = listHeadlineMetrics(status);
  const matchingDifferences = status.differences
    .filter(({ metric }) => metricScope === "all" || headlineMetrics.includes(metric) || isOutcomeRate(status, metric))
    .map((difference) => ({ ...difference, subject: subjectsByKey.get(makeSubjectKey(difference.labels)) }))
    .filter(({ subject }) => subject && matchesFilter(subject));
  const visibleDifferences = matchingDifferences.slice(0, MAX_DIFFERENCE_ROWS);
  const decimals = Math.max(
    SUMMARY_DECIMALS,
    ...visibleDifferences.map((difference) => chooseDecimals([difference.control_value])),
  );
  const rows = visibleDifferences.map((difference) => {
    const { subject, metric, value, low, high, control_value: controlValue } = difference;
    const { colorClass, finding } = classifyDifference(difference, status.metrics[metric]);
    return [
      createSubjectLink(view, subject),
      formatMetricName(metric),
      formatFixed(controlValue, decimals),
      formatFixed(value, decimals, "+"),
      formatPercent(controlValue ? value / Math.abs(controlValue) : null, 1, "+"),
      `${formatFixed(low, decimals, "+")} to ${formatFixed(high, decimals, "+")}`,
      createIntervalGraphic(difference, colorClass),
      createColoredText(colorClass, finding),
    ];
  });
  const columns = [
    "Variant",
    { title: "Metric", class: "text-column" },
    "Control",
    "Difference",
    "Relative",
    { title: "95% interval", class: "double-width" },
    { title: "", class: "graphic-column" },
    { title: "Finding", class: "text-column" },
  ];
  setChildrenById(
    "differences",
    createToolbar(
      `Compared with ${status.differences[0].control}`,
      createMutedText("over all the time that both have served"),
      createButtonGroup("Metrics compared", ["headline", "all"], metricScope, (scope) =>
        updateParams({ compared: scope }),
      ),
    ),
    createWideTable(columns, rows),
    matchingDifferences.length > rows.length &&
      createMutedText(
        `The first ${rows.length} of ${formatInteger(matchingDifferences.length)}. Filter the segments to see others.`,
      ),
    createGlossary([...new Set(visibleDifferences.map(({ metric }) => metric))], status),
  );
}

/** Returns the segments that differ from the selected subject only in the variant label, by descending list count. */
function listVariants({ status, subjects, selectedSubject }) {
  const variantLabel = status.variant_label;
  const segments = subjects.filter(({ segment }) => segment);
  const { labels } = (selectedSubject && variantLabel in selectedSubject.labels ? selectedSubject : segments[0]) ?? {};
  return segments
    .filter((subject) => matchesLabels(labels, subject.labels, variantLabel))
    .sort((a, b) => b.segment.lists - a.segment.lists);
}

/**
 * Returns { value, low, high, isControl } for each of `variants`. Where possible the estimate is the control's value
 * plus the variant's difference, because their overall means may cover different periods.
 */
function estimateMetric(status, variants, metricName) {
  const differencesByKey = new Map(
    status.differences
      .filter(({ metric }) => metric === metricName)
      .map((difference) => [makeSubjectKey(difference.labels), difference]),
  );
  const firstDifference = variants.map(({ key }) => differencesByKey.get(key)).find(Boolean);
  const metric = status.metrics[metricName];
  const addControlValue = (offset) =>
    clamp(firstDifference.control_value + offset, metric.low ?? -Infinity, metric.high ?? Infinity);
  return variants.map(({ key, labels, segment }) => {
    const difference = differencesByKey.get(key);
    if (difference)
      return {
        value: addControlValue(difference.value),
        low: addControlValue(difference.low),
        high: addControlValue(difference.high),
      };
    if (labels[status.variant_label] === firstDifference?.control)
      return { value: addControlValue(0), isControl: true };
    return { value: segment.means[metricName] };
  });
}

/** @param {{number: number, x: object, y: object}[]} points - `x` and `y` are results of `estimateMetric`. */
function drawTradeOff(container, points, xMetric, yMetric) {
  const { clientWidth: width, clientHeight: height } = container;
  const top = 22;
  const bottom = height - 40;
  const right = width - 16;
  const listCoordinates = (axisName) =>
    points.flatMap(({ [axisName]: { value, low, high } }) => [value, low, high]).filter((value) => value != null);
  const yAxis = makeValueAxis(listCoordinates("y"), yMetric, bottom, top, 50);
  const left = yAxis.labelWidthPx;
  const xAxis = makeValueAxis(listCoordinates("x"), xMetric, left, right, 90);
  const createMarker = ({ number, x, y }) => {
    const cx = xAxis.toPixel(x.value);
    const cy = yAxis.toPixel(y.value);
    return createSvg(
      "g",
      { class: `model model-${number}` },
      x.isControl && createSvg("path", { class: "reference", d: `M${left},${cy}H${right}M${cx},${top}V${bottom}` }),
      x.low != null &&
        createSvg("line", { class: "error-bar", x1: xAxis.toPixel(x.low), x2: xAxis.toPixel(x.high), y1: cy, y2: cy }),
      y.low != null &&
        createSvg("line", { class: "error-bar", x1: cx, x2: cx, y1: yAxis.toPixel(y.low), y2: yAxis.toPixel(y.high) }),
      createSvg("circle", { cx, cy, r: 4 }),
      createSvg("text", { x: cx + 7, y: cy - 6 }, number),
    );
  };
  const description = `${formatMetricName(yMetric.name)} against novelty. The table has the values.`;
  setChildren(
    container,
    createSvg(
      "svg",
      { width, height, role: "img", "aria-label": description },
      createGrid(xAxis, yAxis, { left, right, bottom, width }),
      createSvg("text", { x: 0, y: 11 }, `↑ ${formatMetricName(yMetric.name)}`),
      createSvg("text", { x: right, y: height - 4, "text-anchor": "end" }, `${formatMetricName(xMetric.name)} →`),
      points.map(createMarker),
    ),
  );
}

function createEstimateCell(estimates, index) {
  const formatValue = makeFormatter(estimates.map(({ value }) => value));
  const { value, low, high, isControl } = estimates[index];
  const annotation = isControl ? "control" : low != null && `${formatValue(low)} to ${formatValue(high)}`;
  return [formatValue(value), createHtml("small", {}, annotation)];
}

function renderTradeOff(view) {
  const { status, params } = view;
  const allVariants = listVariants(view);
  const variants = allVariants.slice(0, MAX_TRADE_OFF_VARIANTS).sort((a, b) => a.key.localeCompare(b.key));
  const outcomeRates = [...new Set(status.differences.map(({ metric }) => metric))].filter((name) =>
    isOutcomeRate(status, name),
  );
  const relevanceNames = [
    ...RELEVANCE_METRICS.filter((name) => variants.some(({ segment }) => name in segment.means)),
    ...outcomeRates,
  ];
  if (variants.length < 2 || !relevanceNames.length || !status.metrics.novelty) return setChildrenById("trade-off");
  const relevanceName = relevanceNames.includes(params.relevance) ? params.relevance : relevanceNames[0];
  const noveltyEstimates = estimateMetric(status, variants, "novelty");
  const relevanceEstimates = estimateMetric(status, variants, relevanceName);
  const points = variants.map((subject, index) => ({
    subject,
    number: index + 1,
    x: noveltyEstimates[index],
    y: relevanceEstimates[index],
  }));
  const plottablePoints = points.filter(({ x, y }) => x.value != null && y.value != null);
  const draw = (container) =>
    drawTradeOff(container, plottablePoints, status.metrics.novelty, status.metrics[relevanceName]);
  const rows = points.map(({ subject, number }, index) => [
    [createHtml("b", { class: `colored model-${number}` }, `● ${number} `), createSubjectLink(view, subject)],
    createEstimateCell(noveltyEstimates, index),
    createEstimateCell(relevanceEstimates, index),
  ]);
  const notes = [
    noveltyEstimates.some(({ low }) => low != null)
      ? "A bar is the 95% interval of the difference from the control. Where it crosses a dotted line, the difference is not clear."
      : "These are means with no interval. Intervals need the setting control, and enough lists from both variants.",
    allVariants.length > variants.length && ` Only the ${variants.length} with the most lists are shown.`,
    variants.some(({ labels }) => status.shadow_models.includes(labels.model)) &&
      " Feedback favours what was shown, so it understates a shadow model.",
  ];
  const relevanceOptions = relevanceNames.map((name) => [name, formatMetricName(name)]);
  setChildrenById(
    "trade-off",
    createToolbar(
      "Novelty against relevance",
      createMutedText("over all time"),
      createSelect("Relevance", relevanceOptions, relevanceName, (name) => updateParams({ relevance: name })),
    ),
    createHtml(
      "div",
      { class: "two-columns" },
      plottablePoints.length > 0 && createHtml("div", { class: "plot", draw }),
      createHtml(
        "div",
        {},
        createTable(["Segment", "Novelty", formatMetricName(relevanceName)], rows),
        createHtml("p", { class: "note" }, notes),
        createGlossary(["novelty", relevanceName], status),
      ),
    ),
  );
}
