// Plot axes with ticks at round values.

/**
 * @typedef {object} Axis
 * @property {(value: number) => number} toPixel
 * @property {[number, string][]} ticks - The value and the label of each tick.
 * @property {number} [labelWidthPx] - The width that the labels of a vertical value axis need.
 */

const TIME_TICK_STEPS_MS = [
  ...[1, 5, 15, 30].map((seconds) => seconds * SECOND_MS),
  ...[1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * MINUTE_MS),
  ...[1, 2, 4, 7, 14].map((days) => days * DAY_MS),
];
const MIN_TIME_TICK_SPACING_PX = 70;
const CHARACTER_WIDTH_PX = 6.5;
const EPSILON = 1e-9; // the tolerance for floating-point error before rounding

/** Returns the multiples of `step` from `low` to `high`, inclusive. */
function listMultiples(low, high, step) {
  const firstFactor = Math.ceil(low / step - EPSILON);
  const lastFactor = Math.floor(high / step + EPSILON);
  return Array.from({ length: lastFactor - firstFactor + 1 }, (_, index) => (firstFactor + index) * step);
}

/**
 * Pads the range of `values`, but not beyond the range of `metric`. The lower end is at `startPx`.
 * @returns {Axis}
 */
function makeValueAxis(values, metric, startPx, endPx, tickSpacingPx) {
  const min = Math.min(...values);
  const max = Math.max(...values);
  const padding = Math.max((max - min) * 0.08, Math.abs(max) * 0.01) || 0.5;
  const low = Math.min(Math.max(min - padding, metric.low ?? -Infinity), min);
  const high = Math.max(Math.min(max + padding, metric.high ?? Infinity), max);
  const powerOfTen = 10 ** Math.floor(Math.log10(high - low));
  const minTickCount = Math.max(Math.abs(endPx - startPx) / tickSpacingPx / 1.6, 2);
  const candidateSteps = [5, 2, 1, 0.5, 0.2, 0.1, 0.05].map((factor) => factor * powerOfTen);
  const step =
    candidateSteps.find((candidate) => listMultiples(low, high, candidate).length >= minTickCount) ?? powerOfTen / 20;
  const decimals = clamp(-Math.floor(Math.log10(step) + EPSILON), 0, MAX_DECIMALS);
  const ticks = listMultiples(low, high, step).map((value) => [value, formatFixed(value, decimals)]);
  const labelWidthPx = 10 + CHARACTER_WIDTH_PX * Math.max(4, ...ticks.map(([, label]) => label.length));
  return { ticks, labelWidthPx, toPixel: (value) => startPx + ((value - low) / (high - low)) * (endPx - startPx) };
}

/** @returns {Axis} It clamps timestamps to the range from `startTime` to `endTime`. */
function makeTimeAxis(startTime, endTime, startPx, endPx) {
  const durationMs = endTime - startTime;
  const maxTickCount = (endPx - startPx) / MIN_TIME_TICK_SPACING_PX;
  const stepMs = TIME_TICK_STEPS_MS.find((candidate) => durationMs / candidate <= maxTickCount);
  const toPixel = (time) => startPx + clamp((time - startTime) / durationMs, 0, 1) * (endPx - startPx);
  if (!stepMs) return { toPixel, ticks: makeMonthTicks(startTime, endTime, maxTickCount) };
  const formatTick = (time) => (time % DAY_MS ? formatTimeOfDay(time, stepMs < MINUTE_MS) : formatDayAndMonth(time));
  return { toPixel, ticks: listMultiples(startTime, endTime, stepMs).map((time) => [time, formatTick(time)]) };
}

function makeMonthTicks(startTime, endTime, maxTickCount) {
  const getMonthIndex = (time) => 12 * new Date(time).getUTCFullYear() + new Date(time).getUTCMonth();
  const minStepMonths = (endTime - startTime) / (30 * DAY_MS) / maxTickCount;
  const stepMonths = [1, 2, 3, 6].find((months) => months >= minStepMonths) ?? 12 * Math.ceil(minStepMonths / 12);
  return listMultiples(getMonthIndex(startTime - 1) + 1, getMonthIndex(endTime), stepMonths).map((monthIndex) => {
    const year = Math.floor(monthIndex / 12);
    return [Date.UTC(year, monthIndex % 12), `${MONTH_NAMES[monthIndex % 12]} ${year}`];
  });
}

/** `left`, `right` and `bottom` are the edges of the plot area, and `width` is that of the SVG, all in pixels. */
function createGrid(xAxis, yAxis, { left, right, bottom, width }) {
  const isLabelInside = ([value, label]) => xAxis.toPixel(value) + (CHARACTER_WIDTH_PX * label.length) / 2 <= width;
  const yTicks = yAxis.ticks.map(([value, label]) => {
    const y = yAxis.toPixel(value);
    return [
      createSvg("line", { class: "grid", x1: left, x2: right, y1: y, y2: y }),
      createSvg("text", { class: "y-tick", x: left - 7, y: y + 4, "text-anchor": "end" }, label),
    ];
  });
  const xTicks = xAxis.ticks.filter(isLabelInside).map(([value, label]) => {
    const x = xAxis.toPixel(value);
    return [
      createSvg("line", { class: "grid", x1: x, x2: x, y1: bottom, y2: bottom + 4 }),
      createSvg("text", { class: "x-tick", x, y: bottom + 17, "text-anchor": "middle" }, label),
    ];
  });
  return createSvg(
    "g",
    {},
    yTicks,
    xTicks,
    createSvg("line", { class: "grid", x1: left, x2: right, y1: bottom, y2: bottom }),
  );
}
