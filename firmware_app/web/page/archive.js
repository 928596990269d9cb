// Visits and continuous recordings, newest first. The list is polled while it is visible.
const ARCHIVE_PAGE_ROWS = 12;
const ARCHIVE_MAX_LIMIT = 200; // of the API's `limit`
const ARCHIVE_POLL_MS = 2000;
const ARCHIVES = {
  visits: {
    noun: "visit",
    describe: (visit) => `${visit.class ?? "A subject"}, ${visit.end ? `${Math.round(visit.seconds)} s` : "here now"}`,
    hint: "Each time that it followed someone.",
    emptyHint: "Nobody has been followed yet.",
    getAdvice: (mode) => (mode === "off" ? "For clips, turn on Record under Settings." : ""),
  },
  recordings: {
    noun: "recording",
    describe: (recording) => `${(recording.bytes / 1e6).toFixed(1)} MB`,
    hint: "The continuous recording, in parts.",
    emptyHint: "There is no continuous recording yet.",
    getAdvice: (mode) => (mode === "always" ? "" : "To record, set Record to All the time under Settings."),
  },
};
let archiveKind = "visits";
let archiveRowCount = ARCHIVE_PAGE_ROWS;
let archiveRows = new Map(); // by key; reused, so that a refresh loses no tap, focus or thumbnail
let archiveRequestCount = 0;

const formatStart = ({ start }) => new Date(start).toLocaleString([], { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });

function playVideo(url) {
  const video = document.querySelector("video");
  video.src = url;
  getElement("player").showModal();
  video.play().catch(() => {}); // if autoplay is blocked, the player has controls
}

const downloadVideo = (url) => createElement("a", { href: `${url}&download`, download: "" }).click();

function createArchiveRow(kind, item) {
  const path = `${kind}/${item.id}`;
  const video = item.clip ?? item.video;
  const row = createElement("li", {}, createElement("span", {}));
  // The item may have been deleted since the last poll, which `callApi` then reports.
  const openVideo = (action) => async () => ((await callApi(path)) ? action(addToken(video)) : refreshArchive());
  const deleteItem = async () => {
    if (confirm(`Delete the ${ARCHIVES[kind].noun} of ${formatStart(item)} for good?`)) await callApi(path, "DELETE");
    refreshArchive();
  };
  if (kind === "visits") row.prepend(createElement("img", { alt: "", ...(item.picture && { src: addToken(item.picture) }) }));
  if (video) row.append(createElement("button", { onclick: openVideo(playVideo) }, "Play"), createElement("button", { onclick: openVideo(downloadVideo) }, "Save"));
  if (item.end !== null) row.append(createElement("button", { onclick: deleteItem }, "Delete"));
  return row;
}

// The newest `count` items, and whether there are earlier ones. Throws if a request fails.
async function fetchArchive(kind, count) {
  const items = [];
  let next = "";
  while (next !== null && items.length < count) {
    const page = await (await sendRequest(`${kind}?limit=${Math.min(count - items.length, ARCHIVE_MAX_LIMIT)}&before=${next}`)).json();
    items.push(...page[kind]);
    next = page.next;
  }
  return { items, hasMore: next !== null };
}

function showArchive(kind, { items, hasMore }) {
  const archive = ARCHIVES[kind];
  const list = getElement("archive-list");
  archiveRows = new Map(items.map((item) => {
    const key = [item.id, item.end, item.picture, item.clip].join();
    const row = archiveRows.get(key) ?? createArchiveRow(kind, item);
    const text = `${archive.describe(item)}\n${formatStart(item)}`;
    if (row.querySelector("span").textContent !== text) row.querySelector("span").textContent = text;
    return [key, row];
  }));
  const rows = [...archiveRows.values()];
  if (rows.length !== list.children.length || rows.some((row, index) => row !== list.children[index])) list.replaceChildren(...rows);
  getElement("archive-more").hidden = !hasMore;
  setText("archive-more", `Earlier ${kind}`);
  setText("archive-hint", `${items.length ? archive.hint : archive.emptyHint} ${archive.getAdvice(preferences["record.video"])}`);
}

async function refreshArchive() {
  if (activeTab !== "visits" || document.hidden) return;
  const requestNumber = (archiveRequestCount += 1);
  const listing = await fetchArchive(archiveKind, archiveRowCount).catch(() => null); // the headline reports a lost connection
  if (listing && requestNumber === archiveRequestCount) showArchive(archiveKind, listing);
}

async function pollArchive() {
  for (;;) {
    await sleep(ARCHIVE_POLL_MS);
    await refreshArchive();
  }
}

function openArchive(kind) {
  archiveKind = kind;
  archiveRowCount = ARCHIVE_PAGE_ROWS;
  for (const button of queryAll("[data-archive]")) button.setAttribute("aria-pressed", button.dataset.archive === kind);
  refreshArchive();
}

for (const button of queryAll("[data-archive]")) button.onclick = () => openArchive(button.dataset.archive);
getElement("archive-more").onclick = () => {
  archiveRowCount = archiveRows.size + ARCHIVE_PAGE_ROWS;
  refreshArchive();
};
getElement("player").onclose = () => document.querySelector("video").pause();
tabOpenHandlers.visits = () => openArchive(archiveKind);
