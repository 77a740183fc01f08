import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { address } from "./navigation.js";

/** Bars that link to their episodes, or null without data. */
export function histogram(data, column) {
  if (!data) return null;
  const { edges, counts, whole, median } = data;
  const tallest = Math.max(...counts);
  const end = (bin) => edges[bin + 1] - (whole ? 1 : 0);
  const bars = counts.map((episodes, bin) => {
    if (!episodes) return h("span");
    const range = end(bin) === edges[bin] ? number(edges[bin]) : `${number(edges[bin])} to ${number(end(bin))}`;
    const label = `${range}: ${counted(episodes, "episode")}`;
    const href = address("/episodes", { where: `${column} >= ${edges[bin]} AND ${column} < ${edges[bin + 1]}` });
    return h("a", { href, title: label, "aria-label": label }, h("span", { style: { height: `${(100 * episodes) / tallest}%` } }));
  });
  const labels = counts.length > 1 ? [number(edges[0]), number(end(counts.length - 1))] : [];
  const peak = h("p", { class: "peak" }, h("span", {}, `median ${number(median)}`), `tallest bar: ${counted(tallest, "episode")}`);
  return [peak, h("div", { class: "histogram" }, bars), h("div", { class: "axis" }, labels.map((label) => h("span", {}, label)))];
}
