// Formats numbers, timestamps and metric names. Timestamps are epoch milliseconds, and are shown in UTC.

const SECOND_MS = 1e3;
const MINUTE_MS = 60 * SECOND_MS;
const HOUR_MS = 60 * MINUTE_MS;
const DAY_MS = 24 * HOUR_MS;
const MONTH_NAMES = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
const POPULATION = "population"; // the name of the metric, and the key of the subject, for the number of users
const TRAFFIC = "traffic";
const EMPTY_SHARE = "empty_share";
const SUMMARY_DECIMALS = 4; // as in the summary that `streamer replay` prints
const MAX_DECIMALS = 12;

const numberFormatsByDecimals = [];

/** `plusSign` is the prefix of a positive value. A value that rounds to zero has no sign. */
function formatFixed(value, decimals, plusSign = "") {
  if (value == null) return "–";
  numberFormatsByDecimals[decimals] ??= new Intl.NumberFormat("en-US", {
    minimumFractionDigits: decimals,
    maximumFractionDigits: decimals,
  });
  const magnitude = numberFormatsByDecimals[decimals].format(Math.abs(value));
  if (!/[1-9]/.test(magnitude)) return magnitude;
  return (value < 0 ? "−" : plusSign) + magnitude;
}

/** Returns one decimal count for all `values`: what the largest needs, and up to two more for the smallest. */
function chooseDecimals(values) {
  const magnitudes = values.filter(Boolean).map(Math.abs);
  if (!magnitudes.length) return 3;
  const findFirstSignificantDecimal = (magnitude) => -Math.floor(Math.log10(magnitude));
  const max = Math.max(...magnitudes);
  const decimalsForMax = max >= 100 ? 0 : max >= 1 ? 2 : Math.max(3, findFirstSignificantDecimal(max) + 1);
  const decimalsForMin = findFirstSignificantDecimal(Math.min(...magnitudes));
  return Math.min(Math.max(decimalsForMax, decimalsForMin), decimalsForMax + 2, MAX_DECIMALS);
}

/** Returns a function that formats a number with the decimal count that suits all of `values`. */
function makeFormatter(values, plusSign = "") {
  const decimals = chooseDecimals(values);
  return (value) => formatFixed(value, decimals, plusSign);
}

const formatNumber = (value) => makeFormatter([value])(value);
const formatInteger = (value) => formatFixed(value, 0);
const formatPercent = (share, decimals = 0, plusSign = "") =>
  share == null ? "–" : `${formatFixed(100 * share, decimals, plusSign)}%`;
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

const formatMetricName = (name) =>
  name === "ndcg" ? "NDCG" : name === POPULATION ? "Users" : capitalize(name.replaceAll("_", " "));

/** Returns the text that follows a metric's name: its unit, its range and its meaning. */
function describeMetric({ unit, low, high, description, higher_means: higherMeans }) {
  const unitAndRange = low == null || high == null ? unit : [unit, `${low} to ${high}`].filter(Boolean).join(", ");
  return ` (${unitAndRange}). ${description}${higherMeans ? ` Higher means ${higherMeans}.` : ""}`;
}

/** Creates the definitions of the metrics in `metricNames`, which go below a table or a plot. */
function createGlossary(metricNames, { metrics }) {
  const entries = metricNames
    .filter((name) => metrics[name])
    .map((name) => createHtml("li", {}, createHtml("b", {}, formatMetricName(name)), describeMetric(metrics[name])));
  return createHtml("ul", { class: "glossary" }, entries);
}

const formatTimeOfDay = (timestamp, hasSeconds = false) =>
  new Date(timestamp).toISOString().slice(11, hasSeconds ? 19 : 16);
const formatDayAndMonth = (timestamp) =>
  `${new Date(timestamp).getUTCDate()} ${MONTH_NAMES[new Date(timestamp).getUTCMonth()]}`;
const formatDate = (timestamp) => `${formatDayAndMonth(timestamp)} ${new Date(timestamp).getUTCFullYear()}`;
const formatTimestamp = (timestamp) => `${formatDayAndMonth(timestamp)} ${formatTimeOfDay(timestamp)}`;

function formatDuration(durationMs) {
  if (durationMs < MINUTE_MS) return `${Math.round(durationMs / SECOND_MS)} s`;
  if (durationMs < 2 * HOUR_MS) return `${Math.round(durationMs / MINUTE_MS)} min`;
  if (durationMs < 2 * DAY_MS) return `${Math.round(durationMs / HOUR_MS)} h`;
  return `${Math.round(durationMs / DAY_MS)} days`;
}
