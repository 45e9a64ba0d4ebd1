// Charts calls, refusals and latency over time, with an equivalent table for accessibility.

import { h, svg } from "../dom.js";
import { formatCount, renderStat, renderTable } from "../ui.js";
import { formatDuration, createRenderer } from "./common.js";

const LEFT_MARGIN_PX = 56;
const BAR_AREA = { top: 8, height: 110 };
const LINE_AREA = { top: 146, height: 64 };
const HEIGHT_PX = 234;
const START_TIME_FORMAT = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hour12: false };
const SERIES_LABELS = {
  served: "Other calls",
  errors: "Errors",
  refusals: "Refused",
  median: "Median latency",
  p95: "95th percentile",
};

export function createChart(signal) {
  let data;
  const [totals, plotContainer, tableContainer] = [
    h("div", { class: "stats totals" }),
    h("div", { class: "chart" }),
    h("div"),
  ];
  const updateTable = createRenderer(tableContainer, renderBucketTable);
  const details = h("details", { ontoggle: render }, h("summary", "Show as a table"), tableContainer);
  const legend = Object.entries(SERIES_LABELS).map(([key, label]) => h("span", h("i", { class: `key ${key}` }), label));

  function render() {
    if (!data) return;
    const sumField = (key) => data.buckets.reduce((total, bucket) => total + bucket[key], 0);
    const [calls, refusals, errors] = ["calls", "refusals", "errors"].map(sumField);
    const maxP95Ms = Math.max(...data.buckets.map((bucket) => bucket.p95_ms ?? 0));
    const latency = maxP95Ms ? formatDuration(maxP95Ms) : "none";
    const renderCount = (label, number) => renderStat(label, number.toLocaleString("en"));
    totals.replaceChildren(
      renderCount(`Calls since ${new Date(data.buckets[0].time).toLocaleString([], START_TIME_FORMAT)}`, calls),
      renderCount("Refused", refusals),
      renderCount("Errors", errors),
      renderStat("Worst 95th percentile", latency),
    );
    const startTime = new Date(data.buckets[0].time).toLocaleString();
    const label = `${formatCount(calls, "call")} since ${startTime}: ${refusals.toLocaleString("en")} refused, ${formatCount(errors, "error")}. Worst 95th percentile of latency: ${latency}.`;
    plotContainer.replaceChildren(renderPlot(data, Math.max(plotContainer.clientWidth, 240), label));
    if (details.open) updateTable(data.buckets.filter((bucket) => bucket.calls));
  }
  addEventListener("resize", render, { signal });
  return {
    node: h("div", { class: "stack" }, totals, plotContainer, h("div", { class: "legend secondary" }, legend), details),
    update(response) {
      data = response;
      render();
    },
  };
}

/** Round `maximum` up to 2, 4, 6, 8 or 10 times a power of ten, so that the middle tick is an integer. */
function roundUp(maximum) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(maximum, 1)));
  return [2, 4, 6, 8, 10].map((step) => step * unit).find((candidate) => candidate >= maximum);
}

function renderPlot({ buckets, seconds }, width, label) {
  const step = (width - LEFT_MARGIN_PX) / buckets.length;
  const createScale = ({ top, height }, key) => {
    const maximum = roundUp(Math.max(...buckets.map((bucket) => bucket[key] ?? 0)));
    return { maximum, y: (value) => top + height * (1 - value / maximum) };
  };
  const [calls, latency] = [createScale(BAR_AREA, "calls"), createScale(LINE_AREA, "p95_ms")];
  const renderAxis = ({ maximum, y }, format) =>
    [0, maximum / 2, maximum].flatMap((value) => [
      svg("line", { class: "rule", x1: LEFT_MARGIN_PX, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT_MARGIN_PX - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]);
  const isMultiDay = seconds * buckets.length > 2 * 86400;
  const format = isMultiDay
    ? { month: "short", day: "numeric" }
    : { hour: "2-digit", minute: "2-digit", hour12: false };
  const timeLabels = (width < 500 ? [0, 1 / 3, 2 / 3] : [0, 1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6]).map((fraction) => {
    const index = Math.round(fraction * buckets.length);
    return svg(
      "text",
      { x: LEFT_MARGIN_PX + index * step, y: HEIGHT_PX - 4 },
      new Date(buckets[index].time).toLocaleString([], format),
    );
  });
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT_PX}`, role: "img", "aria-label": label },
    renderAxis(calls, (value) => value.toLocaleString("en", { notation: "compact" })),
    renderAxis(latency, (value) => (value >= 1000 ? `${value / 1000} s` : `${value} ms`)),
    buckets.flatMap((bucket, index) =>
      bucket.calls ? renderBar(bucket, LEFT_MARGIN_PX + index * step, step, calls.y) : [],
    ),
    ["p95", "median"].map((key) =>
      renderLine(
        key,
        buckets.map((bucket) => bucket[`${key}_ms`]),
        step,
        latency.y,
      ),
    ),
    timeLabels,
    svg("text", { x: width, y: HEIGHT_PX - 4, "text-anchor": "end" }, "now"),
  );
}

function renderBar(bucket, x, step, y) {
  const { calls, refusals, errors } = bucket;
  const renderSegment = (name, from, to) =>
    svg("rect", { class: name, x: x + step * 0.12, width: step * 0.76, y: y(to), height: y(from) - y(to) });
  const [time, , , , median] = formatBucket(bucket);
  const title = svg(
    "title",
    {},
    `${time}: ${formatCount(calls, "call")}, ${refusals} refused, ${formatCount(errors, "error")}, median ${median}`,
  );
  return svg(
    "g",
    {},
    title,
    renderSegment("refusals", 0, refusals),
    renderSegment("errors", refusals, refusals + errors),
    renderSegment("served", refusals + errors, calls),
  );
}

/** Render one latency series. A null value leaves a gap, and an isolated value is a dot. */
function renderLine(key, values, step, y) {
  const pathCommands = values.map((value, index) => {
    if (value === null) return "";
    const point = `${LEFT_MARGIN_PX + (index + 0.5) * step} ${y(value)}`;
    return index && values[index - 1] !== null ? `L${point}` : `M${point}h0.1`;
  });
  return svg("path", { class: key, d: pathCommands.join("") });
}

function formatBucket({ time, calls, refusals, errors, median_ms, p95_ms }) {
  const latencies = [median_ms, p95_ms].map((ms) => (ms === null ? "none" : formatDuration(ms)));
  return [new Date(time).toLocaleString(), ...[calls, refusals, errors].map(String), ...latencies];
}

function renderBucketTable(buckets) {
  return renderTable(["From", "Calls", "Refused", "Errors", "Median", "95th percentile"], buckets.map(formatBucket));
}
