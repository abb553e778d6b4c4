// Draws a metric over time as SVG, with its expected band, incidents, acceptances, deploys and reference lines.

/**
 * @typedef {object} Point
 * @property {number} time
 * @property {?number} value
 * @property {number} [startTime] - Only for a mean, which covers the interval from `startTime` to `time`.
 * @property {?number} [expected] - Only for a point of a drift trace, like the band's edges `low` and `high`.
 *
 * @typedef {{colorClass: string, name: string, note?: string, points: Point[]}} Line
 *
 * @typedef {object} Plot
 * @property {object} metric - Its element of `status.metrics`.
 * @property {Line[]} lines - The main line first.
 * @property {number} startTime
 * @property {number} endTime
 * @property {object[]} incidents
 * @property {number[]} acceptanceTimes
 * @property {{time: number, name: string}[]} deploys - Oldest first.
 * @property {[string, number][]} references - The name and the value of each horizontal reference line.
 * @property {?{name: string, value: number}} bound - The floor or ceiling that the latest incident violates.
 * @property {{time: number, value: number, colorClass: string} | false} marker - The dot at the caption's value.
 * @property {boolean} isLoading
 */

const PLOT_MARGIN_PX = { right: 10, top: 14, bottom: 22 };
const REFERENCE_LABEL_WIDTH_PX = 76;
const REFERENCE_LABEL_HEIGHT_PX = 12;
const VALUE_TICK_SPACING_PX = 42;
const MIN_INCIDENT_WIDTH_PX = 4;
const DEPLOY_LABEL_CHARACTER_WIDTH_PX = 6.5;
const MAX_DEPLOY_LABEL_LENGTH = 16;
const ACCEPTANCE_LABEL_WIDTH_PX = 56;
const DEPLOY_TOOLTIP_DISTANCE_PX = 8;

// { plotId, fraction } of the pointer or keyboard cursor, where `fraction` is from 0 to 1. It persists across renders.
let plotCursor = null;

/** Returns the runs of consecutive `points` whose `field` has a value. */
function splitIntoRuns(points, field) {
  const runs = [[]];
  for (const point of points) {
    if (point[field] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

const hasBand = ({ points }) => points.some(({ low }) => low != null);

/** @param {Plot} plot */
function drawPlot(container, plot) {
  const { lines, startTime, endTime, incidents, acceptanceTimes, bound, marker, metric } = plot;
  const values = lines
    .flatMap(({ points }) => points.flatMap(({ value, low, high }) => [value, low, high]))
    .filter((value) => value != null);
  if (!values.length) {
    const message = plot.isLoading ? "Loading" : "Nothing to plot in this range.";
    return setChildren(container, createHtml("p", { class: "muted" }, message));
  }

  // A reference far from the values is omitted, because it would flatten the lines.
  const min = Math.min(...values);
  const max = Math.max(...values);
  const halfRange = (max - min) / 2;
  const references = plot.references.filter(([, value]) => value > min - halfRange && value < max + halfRange);
  if (bound) references.push([bound.name, bound.value]);

  const { clientWidth: width, clientHeight: height } = container;
  const { top } = PLOT_MARGIN_PX;
  const bottom = height - PLOT_MARGIN_PX.bottom;
  const yAxis = makeValueAxis(
    [min, max, ...references.map(([, value]) => value)],
    metric,
    bottom,
    top,
    VALUE_TICK_SPACING_PX,
  );
  const left = yAxis.labelWidthPx;
  const right = width - (references.length ? REFERENCE_LABEL_WIDTH_PX : PLOT_MARGIN_PX.right);
  const xAxis = makeTimeAxis(startTime, endTime, left, right);

  const toPixelY = (value) => (value == null ? top : yAxis.toPixel(value)); // A band may have no upper edge.
  const formatVertices = (run, field) =>
    run.map((point) => `${xAxis.toPixel(point.time).toFixed(1)},${toPixelY(point[field]).toFixed(1)}`);
  // An isolated mean is drawn across the interval that it covers.
  const extendSinglePoint = (run) =>
    run.length > 1 ? run : [{ ...run[0], time: run[0].startTime ?? run[0].time }, ...run];
  const formatLinePath = (points, field) =>
    splitIntoRuns(points, field)
      .map((run) => `M${formatVertices(extendSinglePoint(run), field).join("L")}`)
      .join("");
  const formatBandPath = (run) =>
    `M${[...formatVertices(run, "high"), ...formatVertices(run, "low").reverse()].join("L")}Z`;
  const createVerticalLine = (className, time) =>
    createSvg("line", { class: className, x1: xAxis.toPixel(time), x2: xAxis.toPixel(time), y1: top, y2: bottom });
  const createIncidentArea = (incident) => {
    const x = Math.min(xAxis.toPixel(incident.start), right - MIN_INCIDENT_WIDTH_PX);
    const areaWidth = Math.max(xAxis.toPixel(incident.end ?? endTime) - x, MIN_INCIDENT_WIDTH_PX);
    const className = `incident ${getSeverityColorClass(incident.severity)}`;
    return createSvg("rect", { class: className, x, width: areaWidth, y: top, height: bottom - top });
  };
  const cursorPoints = findCursorPoints(container, plot, lines);
  const cursorTime = cursorPoints[0]?.point.time;
  const cursorDeploys = plot.deploys.filter(
    ({ time }) => Math.abs(xAxis.toPixel(time) - xAxis.toPixel(cursorTime)) <= DEPLOY_TOOLTIP_DISTANCE_PX,
  );

  setChildren(
    container,
    createSvg(
      "svg",
      { width, height, role: "img", "aria-label": `${formatMetricName(metric.name)} over time` },
      createGrid(xAxis, yAxis, { left, right, bottom, width }),
      createSvg("g", {}, incidents.map(createIncidentArea)),
      lines
        .filter(hasBand)
        .map(({ points }) => [
          createSvg("path", { class: "band", d: splitIntoRuns(points, "low").map(formatBandPath).join("") }),
          createSvg("path", { class: "expected", d: formatLinePath(points, "expected") }),
        ]),
      references.map(([, value]) =>
        createSvg("line", {
          class: "reference",
          x1: left,
          x2: right,
          y1: yAxis.toPixel(value),
          y2: yAxis.toPixel(value),
        }),
      ),
      lines
        .toReversed()
        .map(({ colorClass, points }) =>
          createSvg("path", { class: `line ${colorClass}`, d: formatLinePath(points, "value") }),
        ),
      plot.deploys.map(({ time }) => createVerticalLine("deploy", time)),
      createDeployLabels(plot, xAxis, top - 4, width),
      acceptanceTimes.map((time) => createVerticalLine("accepted", time)),
      acceptanceTimes
        .slice(-1)
        .map((time) =>
          createSvg(
            "text",
            { x: Math.min(xAxis.toPixel(time), width - 28), y: top - 4, "text-anchor": "middle" },
            "accepted",
          ),
        ),
      createReferenceLabels(references, yAxis, right + 7, bottom),
      marker &&
        createSvg("circle", {
          class: marker.colorClass,
          r: 3.5,
          cx: xAxis.toPixel(marker.time),
          cy: yAxis.toPixel(marker.value),
        }),
      cursorTime != null && createVerticalLine("cursor", cursorTime),
    ),
    cursorTime != null && createTooltip(cursorPoints, cursorDeploys, xAxis.toPixel(cursorTime) < width / 2 ? "right" : "left"),
  );
  attachCursorHandlers(container, plot, left, right);
}

/** Creates a label above each deploy, unless it would overlap that of a later deploy or of the latest acceptance. */
function createDeployLabels({ deploys, acceptanceTimes }, xAxis, y, width) {
  const getSpan = (time, widthPx) => ({ x: clamp(xAxis.toPixel(time), widthPx / 2, width - widthPx / 2), widthPx });
  const usedSpans = acceptanceTimes.slice(-1).map((time) => getSpan(time, ACCEPTANCE_LABEL_WIDTH_PX));
  return deploys.toReversed().map(({ time, name }) => {
    const text = name.length > MAX_DEPLOY_LABEL_LENGTH ? `${name.slice(0, MAX_DEPLOY_LABEL_LENGTH - 1)}…` : name;
    const span = getSpan(time, (text.length + 1) * DEPLOY_LABEL_CHARACTER_WIDTH_PX);
    if (usedSpans.some(({ x, widthPx }) => Math.abs(x - span.x) < (widthPx + span.widthPx) / 2)) return null;
    usedSpans.push(span);
    return createSvg("text", { class: "deploy-label", x: span.x, y, "text-anchor": "middle" }, text);
  });
}

/** Creates the labels at `x`, beside the plot area. A label moves up if it would overlap the one below it. */
function createReferenceLabels(references, yAxis, x, bottom) {
  let y = bottom + REFERENCE_LABEL_HEIGHT_PX;
  return references
    .toSorted(([, a], [, b]) => a - b)
    .map(([name, value]) => {
      y = Math.min(yAxis.toPixel(value) + 4, y - REFERENCE_LABEL_HEIGHT_PX);
      return createSvg("text", { class: "reference-label", x, y }, name);
    });
}

/**
 * Returns { line, point } with the point of each of `lines` that is nearest to the cursor, or [] if the cursor is not
 * in `container`. A line after the first is omitted unless it covers the cursor's time.
 */
function findCursorPoints(container, { startTime, endTime }, lines) {
  if (plotCursor?.plotId !== container.id) return [];
  const time = startTime + plotCursor.fraction * (endTime - startTime);
  const getDistance = (point) => Math.abs(point.time - time);
  const coversCursor = ({ points }) => (points[0].startTime ?? points[0].time) <= time && time <= points.at(-1).time;
  return lines
    .filter(({ points }) => points.length)
    .filter((line, index) => index === 0 || coversCursor(line))
    .map((line) => ({
      line,
      point: line.points.reduce((nearest, point) => (getDistance(point) < getDistance(nearest) ? point : nearest)),
    }));
}

/** A band that admits every value, as that of `traffic` does, is replaced by the expected value. */
function describePointBand({ expected, low, high }, formatValue) {
  if (high != null) return `Band: ${formatValue(low)} to ${formatValue(high)}`;
  return low > 0 ? `Band: at least ${formatValue(low)}` : `Expected: ${formatValue(expected)}`;
}

function createTooltip(cursorPoints, deploys, side) {
  const formatValue = makeFormatter(cursorPoints.flatMap(({ point }) => [point.value, point.low, point.high]));
  const { startTime, time } = cursorPoints[0].point;
  const intervalText = startTime == null ? "" : `${formatDuration(time - startTime)} to `;
  return createHtml(
    "div",
    { class: `tooltip ${side}`, role: "status" },
    createHtml("div", {}, `${intervalText}${formatDate(time)} ${formatTimeOfDay(time)} UTC`),
    cursorPoints.map(({ line, point }) => [
      createHtml("div", {}, `${line.name}: `, createHtml("b", {}, formatValue(point.value))),
      point.low != null && createHtml("div", {}, describePointBand(point, formatValue)),
    ]),
    deploys.map(({ time, name }) =>
      createHtml("div", {}, `Deploy at ${formatTimeOfDay(time)}: `, createHtml("b", {}, name)),
    ),
  );
}

/** Lets the pointer and the keyboard move the cursor. `left` and `right` are the plot area's edges, in pixels. */
function attachCursorHandlers(container, plot, left, right) {
  const { startTime, endTime } = plot;
  const { points } = plot.lines.find((line) => line.points.length);
  const moveCursor = (fraction) => {
    plotCursor = fraction == null ? null : { plotId: container.id, fraction: clamp(fraction, 0, 1) };
    drawAllPlots();
  };
  container.onpointermove = container.onpointerdown = (event) =>
    moveCursor((event.clientX - container.getBoundingClientRect().left - left) / (right - left));
  container.onpointerleave = (event) => {
    if (event.pointerType !== "touch") moveCursor(null);
  };
  container.onblur = () => moveCursor(null);
  container.onkeydown = (event) => {
    const [current] = findCursorPoints(container, plot, [{ points }]);
    const index = current ? points.indexOf(current.point) : points.length;
    const nextIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: points.length }[event.key];
    if (nextIndex == null) return;
    event.preventDefault();
    moveCursor((points[clamp(nextIndex, 0, points.length - 1)].time - startTime) / (endTime - startTime));
  };
}
