// Building blocks. Strings only ever become text nodes, so nothing in the data can become markup.

import { count } from "./format.js";
import { address } from "./navigation.js";

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** An id or a column's name, which wraps after a slash rather than in mid-word. */
export const breakable = (name) => name.split(/(?<=\/)/).map((part, number) => [number > 0 && h("wbr"), part]);

export const link = (path, params, ...content) => h("a", { href: address(path, params) }, content);

export const card = (title, ...content) => h("section", { class: "card" }, h("h2", {}, title), content);

export const emptyState = (title, ...content) =>
  h("div", { class: "card empty" }, h("h1", {}, title), content.map((part) => h("p", {}, part)));

/** Columns are `{ title, cell(row), class }`. */
export function table(columns, rows, rowAttributes = () => ({})) {
  const head = columns.map((column) => h("th", { class: column.class, "aria-sort": column.sort }, column.title));
  const cells = (row) => columns.map((column) => h("td", { class: column.class }, column.cell(row)));
  const body = rows.map((row) => h("tr", rowAttributes(row), cells(row)));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

const keyHint = (key) => key && h("kbd", { "aria-hidden": "true" }, key);

export function linkButton(url, label, key) {
  return h("a", { class: "button", href: url, "aria-disabled": url ? null : "true" }, label, keyHint(key));
}

/** A button that shows the key which does the same. */
export const keyButton = (label, key, onclick, classes) => h("button", { type: "button", class: classes, onclick }, label, keyHint(key));

/** Asks before a change that takes steps away. Enter confirms, unless `isDanger`, and Escape cancels. */
export function confirmation(title, content, label, onConfirm, isDanger = false) {
  const onsubmit = (event) => {
    event.preventDefault();
    dialog.close();
    onConfirm().catch(report);
  };
  const buttons = h(
    "div",
    { class: "row" },
    h("button", { type: "button", class: "last", onclick: () => dialog.close() }, "Cancel"),
    h("button", { class: isDanger ? "danger" : "primary" }, label),
  );
  const dialog = h("dialog", { onclose: () => dialog.remove() }, h("form", { onsubmit }, h("h2", {}, title), content, buttons));
  document.querySelector("main").append(dialog);
  dialog.showModal();
  if (!isDanger) (dialog.querySelector("input[type=text]") ?? buttons.lastChild).focus();
}

export function pager(path, params, { page, pages }) {
  const to = (number) => (number !== page && number >= 1 && number <= pages ? address(path, { ...params, page: number }) : null);
  return (
    pages > 1 &&
    h(
      "nav",
      { class: "pager", "aria-label": "Pages" },
      linkButton(to(1), "First"),
      linkButton(to(page - 1), "Previous"),
      h("span", { class: "muted" }, `${count(page)} of ${count(pages)}`),
      linkButton(to(page + 1), "Next"),
      linkButton(to(pages), "Last"),
    )
  );
}

export function outcome(success) {
  return success != null && h("span", { class: success ? "tag good" : "tag bad" }, success ? "success" : "failure");
}

export function meter(fraction) {
  return h("span", { class: "meter" }, h("span", { style: { width: `${Math.min(1, fraction) * 100}%` } }));
}

let toastTimer;

export function toast(message, isError = false) {
  const element = document.getElementById("toast");
  element.textContent = message;
  element.className = isError ? "shown error" : "shown";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.classList.remove("shown"), isError ? 10000 : 3500);
}

export function report(error) {
  if (error.name !== "AbortError") toast(error.message, true);
}

/** Handles single keys until `signal` ends, except while the user types or a dialog is open. */
export function onKeys(handlers, signal) {
  const handle = (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const isBusy = event.target.closest("input:not([type=range]), textarea, select") || document.querySelector("dialog[open]");
    const isOwn = (key === " " && event.target.closest("summary, button:not(.play)")) || (key === "Enter" && event.target.closest("a, button, summary"));
    if (!Object.hasOwn(handlers, key) || isBusy || isOwn || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    handlers[key](event);
  };
  addEventListener("keydown", handle, { signal });
}
