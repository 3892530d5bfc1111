"use strict";
// What the server would answer about episodes, worked out from the data of an exported file.

/** If it is an image in a message, or in an example. */
function digestOf(value) {
  const digest = value?.type === "image" ? value.digest : value?.$image;
  return typeof digest === "string" && /^[0-9a-f]{64}$/.test(digest) ? digest : null;
}

function imageAddress(run, digest) {
  return EXPORTED ? EXPORTED[run.number].images[digest] : `runs/${run.number}/image?digest=${digest}`;
}

function exportedEpisodes(data, query) {
  const wanted = (row) => ["split", "task", "status", "step"].every((key) => !query[key] || query[key] === `${row[key]}`);
  const rows = data.rows.filter(wanted);
  if (query.order !== "oldest") rows.reverse();
  const sign = { best: -1, worst: 1 }[query.order];
  const rank = (row) => (row.reward === null ? Number.MAX_VALUE : sign * row.reward);
  if (sign) rows.sort((a, b) => rank(a) - rank(b));
  const strings = (value) => {
    if (!value || typeof value !== "object") return [value];
    if (value.type === "text" && "text" in value) return strings(value.text);
    return digestOf(value) ? [] : Object.values(value).flatMap(strings);
  };
  const needle = query.text.toLowerCase();
  const found = rows.flatMap((row) => {
    if (!needle) return [row];
    const { id, reason, example, info, turns } = data.groups[row.group].find((episode) => episode.id === row.id);
    const said = turns.map((turn) => [turn.text, turn.reasoning, turn.tool_calls, turn.messages.map((m) => m.content)]);
    const place = (text) => (typeof text === "string" ? text.toLowerCase().indexOf(needle) : -1);
    const text = strings([said, id, reason, example, info]).find((each) => place(each) >= 0);
    return text ? [{ ...row, preview: text.slice(Math.max(place(text) - 20, 0)).slice(0, 160) }] : [];
  });
  return { rows: found, total: rows.length, next: null };
}

EXPORTED_ANSWERS.episodes = exportedEpisodes;
EXPORTED_ANSWERS.group = (data, { name }) => data.groups[name] ?? [];
