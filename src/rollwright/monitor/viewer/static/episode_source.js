"use strict";
// What the server would answer about episodes, worked out from the data of an exported file.

/** Ranks after every reward. */
const UNSCORED_RANK = 1e300;

function imageAddress(run, digest) {
  if (!/^[0-9a-f]{64}$/.test(digest)) return null;
  return EXPORTED ? EXPORTED[run.number].images[digest] : `runs/${run.number}/image?digest=${digest}`;
}

function textsOfFields(fields) {
  return fields.map(([name, value]) => (name ? `${name}: ${value}` : value));
}

function textsOfCall(call) {
  return [call.name, ...textsOfFields(call.arguments)];
}

function textsOfMessage(message) {
  const texts = message.parts.filter((part) => typeof part === "string");
  return [message.name, message.reasoning, ...texts, ...message.calls.flatMap(textsOfCall)];
}

/** As `searched_texts` in transcripts.py. */
function searchedTexts(episode) {
  const ofTurn = (turn) => {
    const messages = [...turn.new.map((added) => episode.messages[added.message]), turn.reply];
    return [...messages.flatMap(textsOfMessage), turn.player ?? "", ...textsOfFields(turn.notes)];
  };
  const fields = textsOfFields([...episode.example, ...episode.notes, ...episode.logged]);
  const names = [episode.id, episode.task, ...Object.keys(episode.rewards)];
  return [episode.reason, ...names, ...episode.turns.flatMap(ofTurn), ...fields, episode.output];
}

function firstHit(episode, needle) {
  for (const text of searchedTexts(episode)) {
    const at = text.toLowerCase().indexOf(needle);
    if (at < 0) continue;
    const start = Math.max(at - 40, 0);
    return (start ? "…" : "") + text.slice(start, at + needle.length + 240);
  }
  return null;
}

function rankIn(order, { reward, number: place }) {
  if (order === "oldest") return [0, place];
  if (order === "newest") return [0, -place];
  return [reward === null ? UNSCORED_RANK : reward * (order === "best" ? -1 : 1), -place];
}

function compareRanks(a, b) {
  return a.rank[0] - b.rank[0] || a.rank[1] - b.rank[1];
}

/** Every attempt that the file holds, in the journal's order. */
function exportedAttempts(data) {
  return Object.values(data.episodes)
    .flat()
    .sort((a, b) => a.number - b.number);
}

function exportedAttempt(data, { id, attempt }) {
  return exportedAttempts(data).findLast((each) => each.id === id && (!attempt || each.attempt === attempt));
}

EXPORTED_ANSWERS.episodes = (data, query) => {
  const passes = (row) => {
    if (["split", "task", "step"].some((key) => query[key] && query[key] !== `${row[key]}`)) return false;
    if (query.status) return query.status === (row.retried ? "retried" : row.status);
    return !row.retried || query.text !== "";
  };
  const matching = exportedAttempts(data).filter(passes);
  const needle = query.text.toLowerCase();
  const rows = matching
    .map((row) => ({ ...row, rank: rankIn(query.order, row), hit: needle && firstHit(row, needle) }))
    .filter((row) => row.hit || !needle);
  const total = matching.filter((row) => !row.retried || query.status === "retried").length;
  return { rows, total, next: null, progress: 1, changed: [], revision: 1, known: 0, indexed: 1 };
};

EXPORTED_ANSWERS.group = (data, { id }) =>
  exportedAttempts(data).filter((row) => row.group === data.episodes[id]?.[0]?.group);

EXPORTED_ANSWERS.evaluations = (data, { id }) => {
  const { slot } = exportedAttempt(data, { id });
  return exportedAttempts(data).filter((row) => row.split === "eval" && row.slot === slot && !row.retried);
};

EXPORTED_ANSWERS.episode = (data, wanted) => ({ episode: exportedAttempt(data, wanted) ?? null });

EXPORTED_ANSWERS.tokens = (data, wanted) => ({ tokens: exportedAttempt(data, wanted)?.tokens ?? null });
