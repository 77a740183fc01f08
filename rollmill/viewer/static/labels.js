// Labelling and deleting an episode. A label changes the page in place, so that playing goes on.

import { change } from "./api.js";
import { confirmation, h, keyButton, onKeys, report, toast } from "./dom.js";
import { counted } from "./format.js";
import { address, go } from "./navigation.js";

const OUTCOMES = [
  [true, "Success", "S"],
  [false, "Failure", "F"],
  [null, "No label", "U"],
];

export function outcomeButtons(episode, onChange, signal) {
  const show = () => OUTCOMES.forEach(([success], number) => (buttons[number].ariaPressed = String(episode.success === success)));
  const mark = (success) => (event) => {
    if (event.repeat) return;
    change("success", episode, { success }).then(() => {
      episode.success = success;
      show();
      onChange();
    }, report);
  };
  const buttons = OUTCOMES.map(([success, label, key]) => keyButton(label, key, mark(success)));
  onKeys(Object.fromEntries(OUTCOMES.map(([success, , key]) => [key.toLowerCase(), mark(success)])), signal);
  show();
  return buttons;
}

export function instructionEditor(episode, signal) {
  const element = h("div", { class: "row instructing" });
  function show() {
    const text = h("p", { class: episode.instruction ? "instruction" : "muted" }, episode.instruction || "No instruction");
    element.replaceChildren(text, keyButton("Edit instruction", "E", open));
  }
  function open() {
    async function save() {
      const instruction = field.value.trim();
      field.blur(); // The next key may be for the list.
      try {
        await change("instruction", episode, { instruction });
        episode.instruction = instruction || null;
        show();
      } catch (error) {
        report(error); // What was typed stays.
      }
    }
    const onkeydown = (event) => {
      const isSave = event.key === "Enter" && !event.shiftKey;
      if (event.isComposing || !(isSave || event.key === "Escape")) return;
      event.preventDefault();
      event.stopPropagation();
      if (isSave) save();
      else show();
    };
    const field = h("textarea", { rows: 1, "aria-label": "Instruction", onkeydown }, episode.instruction);
    element.replaceChildren(field, keyButton("Save", "Enter", save, "primary"), keyButton("Cancel", "Esc", show));
    field.focus();
    field.select();
  }
  onKeys({ e: open }, signal);
  show();
  return element;
}

export function deleteButton(episode, list, signal) {
  const { id, position } = episode;
  async function remove() {
    const { pairs_dropped: pairs } = await change("delete", episode);
    toast(`Deleted ${id}${pairs ? ` and ${counted(pairs, "preference pair")}` : ""}.`);
    const other = position.next ?? position.previous;
    if (!signal.aborted) go(other ? address("/episode", { id: other, ...list }) : address("/episodes", list), { replace: true });
  }
  const ask = () => {
    const text = h("p", {}, "Its preference pairs go with it. Earlier versions keep it, so ", h("code", {}, "rollmill rollback"), " can undo this.");
    confirmation(`Delete ${id}?`, text, "Delete episode", remove, true);
  };
  onKeys({ Delete: ask }, signal);
  return keyButton("Delete", "Del", ask, "danger");
}
