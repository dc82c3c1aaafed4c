"use strict";
const PAGE_SIZE = 15;
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const formatCount = (count) => count.toLocaleString("en");

// A query has words, each of which must occur in a row, and quoted names, each of which must be a
// whole label. A name matches in any letter case, unless a label has exactly that spelling.
function parseQuery(text, knownLabels) {
  const query = { words: [], labelGroups: [] };
  for (const [token, quoted] of text.matchAll(/"((?:\\.|[^"\\])+)"|[^\s",]+/g)) {
    if (quoted === undefined) {
      query.words.push(token.toLowerCase());
      continue;
    }
    const name = quoted.replace(/\\(["\\])/g, "$1");
    const matches = knownLabels.filter((label) => label.toLowerCase() === name.toLowerCase());
    query.labelGroups.push(matches.includes(name) ? [name] : matches);
  }
  return query;
}

// Makes a section's table searchable and sortable, and returns the function that renders it.
// `onFilter` receives the matching rows, the query and the rule kind, and returns status text.
function initializeTable(section, noun, onFilter = () => "") {
  const [searchInput, kindSelect, body] = ["input", "select", "tbody"].map((tag) => section.querySelector(tag));
  const [status, pagination, moreButton] = selectAll(".status, .pagination, .pagination + button", section);
  const headers = selectAll("th", section);
  const rows = [...body.rows].map((element) => ({
    element,
    text: element.cells[0].textContent.toLowerCase(),
    labels: selectAll(".label", element).map((label) => label.dataset.label),
    values: [...element.cells].map((cell) => cell.dataset.value ?? cell.textContent),
  }));
  const knownLabels = [...new Set(rows.flatMap((row) => row.labels))];
  let rowLimit = PAGE_SIZE;

  function renderRows() {
    const query = parseQuery(searchInput.value, knownLabels);
    const kind = kindSelect?.value ?? "";
    const matches = rows.filter((row) =>
      (!kind || row.element.dataset.kind === kind) &&
      query.labelGroups.every((group) => group.some((label) => row.labels.includes(label))) &&
      query.words.every((word) => row.text.includes(word))).map((row) => row.element);
    const matchIndices = new Map(matches.map((element, index) => [element, index]));
    let linkNote = "";
    for (const { element } of rows) {
      // A linked row is visible under any query, so following a link never changes the query.
      const isLinked = element.id !== "" && `#${element.id}` === location.hash;
      const index = matchIndices.get(element) ?? Infinity;
      element.hidden = !isLinked && !matchIndices.has(element);
      element.classList.toggle("overflow", !isLinked && index >= rowLimit);
      element.classList.toggle("linked", isLinked);
      if (isLinked && index >= rowLimit) linkNote = ", and the linked one";
    }
    const isFiltered = Boolean(kind || query.labelGroups.length || query.words.length);
    const totalText = `${formatCount(rows.length)} ${noun}${rows.length === 1 ? "" : "s"}`;
    const matchText = `${formatCount(matches.length)} of ${totalText} ${matches.length === 1 ? "matches" : "match"}`;
    status.textContent = `${isFiltered ? matchText : totalText}.${onFilter(matches, query, kind)}`;
    const visibleCount = Math.min(rowLimit, matches.length);
    pagination.textContent = `Showing ${formatCount(visibleCount)} of ${formatCount(matches.length)}${linkNote}.`;
    moreButton.hidden = matches.length <= rowLimit;
  }

  function sortRows(header, column) {
    const isNumeric = header.classList.contains("number");
    const isDescending = header.ariaSort ? header.ariaSort === "ascending" : isNumeric;
    const compareValues = isNumeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    // In either direction, estimates from too few rows come after the others, and empty cells last.
    const getTier = (row) => {
      if (row.values[column] === "") return 2;
      return Number(row.element.cells[column].matches(".low-support .estimate"));
    };
    const sign = isDescending ? -1 : 1;
    rows.sort((a, b) => getTier(a) - getTier(b) || sign * compareValues(a.values[column], b.values[column]));
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = isDescending ? "descending" : "ascending";
    body.replaceChildren();
    for (const row of rows) body.append(row.element);
    renderRows();
  }

  headers.forEach((header, column) => header.addEventListener("click", () => sortRows(header, column)));
  section.addEventListener("input", () => { rowLimit = PAGE_SIZE; renderRows(); });
  moreButton.addEventListener("click", () => { rowLimit *= 4; renderRows(); });
  // After back navigation, the browser restores the search input without an input event.
  addEventListener("pageshow", () => setTimeout(renderRows));
  renderRows();
  return renderRows;
}

// Makes the rule graph interactive, and returns the function that filters it to the matching rules.
function initializeGraph(section) {
  const blocks = selectAll(".panel svg", section).map((element) => ({
    element,
    ruleIndices: element.dataset.rules.split(" "),
  }));
  const drawnIndices = new Set(blocks.flatMap((block) => block.ruleIndices));
  const nodes = selectAll(".node", section);
  const nodesAndEdges = selectAll("[data-kinds]", section);
  const searchInput = section.querySelector("input");
  const VISIBLE_NODE = "svg:not([hidden]) .node:not([hidden])";

  function searchLabel(node) {
    searchInput.value = JSON.stringify(node.dataset.label);
    searchInput.dispatchEvent(new Event("input", { bubbles: true }));
    section.querySelector("table").scrollIntoView({ block: "nearest" });
  }

  // A roving tabindex: each panel is one tab stop, and the arrow keys move between its nodes.
  function setTabStop(panel, node) {
    for (const other of selectAll(".node[tabindex]", panel)) other.removeAttribute("tabindex");
    node?.setAttribute("tabindex", 0);
  }

  function handleKey(panel, event) {
    const visibleNodes = selectAll(VISIBLE_NODE, panel);
    const index = visibleNodes.indexOf(event.target);
    const targetIndices = {
      ArrowRight: index + 1, ArrowDown: index + 1, ArrowLeft: index - 1, ArrowUp: index - 1,
      Home: 0, End: visibleNodes.length - 1,
    };
    const nextNode = event.altKey || event.metaKey ? null : visibleNodes[targetIndices[event.key]];
    if (nextNode) setTabStop(panel, nextNode);
    else if (index >= 0 && ["Enter", " "].includes(event.key)) searchLabel(event.target);
    else return;
    event.preventDefault();
    (nextNode ?? event.target).focus();
  }

  function updatePanel(graphSection) {
    const panel = graphSection.querySelector(".panel");
    const firstNode = panel.querySelector(VISIBLE_NODE);
    const firstMatch = panel.querySelector(`${VISIBLE_NODE}.match`);
    graphSection.hidden = !firstNode;
    graphSection.querySelector(".more").hidden = panel.scrollHeight <= panel.clientHeight;
    if (panel.contains(document.activeElement)) return;
    setTabStop(panel, firstMatch ?? firstNode);
    if (!firstMatch) return;
    const [nodeBox, panelBox] = [firstMatch, panel].map((element) => element.getBoundingClientRect());
    panel.scrollBy(nodeBox.left - panelBox.left - panelBox.width / 2, nodeBox.top - panelBox.top - 60);
  }

  const graphSections = selectAll(".graph-section", section);
  for (const graphSection of graphSections) {
    const panel = graphSection.querySelector(".panel");
    panel.addEventListener("click", ({ target }) => {
      const node = target.closest(".node");
      if (node) searchLabel(node);
    });
    panel.addEventListener("keydown", (event) => handleKey(panel, event));
    graphSection.querySelector("button").addEventListener("click", ({ target }) => {
      panel.classList.add("expanded");
      target.parentElement.hidden = true;
    });
  }
  for (const node of nodes) node.setAttribute("role", "button");

  return function filterGraph(matchingRows, query, kind) {
    const matchingIndices = new Set(matchingRows.map((row) => row.id.replace("rule-", "")));
    for (const { element, ruleIndices } of blocks) {
      element.toggleAttribute("hidden", !ruleIndices.some((index) => matchingIndices.has(index)));
    }
    for (const element of nodesAndEdges) element.toggleAttribute("hidden", !element.dataset.kinds.includes(kind));
    const queryLabels = query.labelGroups.flat();
    for (const node of nodes) {
      const text = node.firstElementChild.textContent.toLowerCase();
      const isMatch = queryLabels.includes(node.dataset.label) || query.words.some((word) => text.includes(word));
      node.classList.toggle("match", isMatch);
    }
    graphSections.forEach(updatePanel);
    const undrawnCount = [...matchingIndices].filter((index) => !drawnIndices.has(index)).length;
    return undrawnCount ? ` ${formatCount(undrawnCount)} ${undrawnCount === 1 ? "is" : "are"} in the table only.` : "";
  };
}

// The narrow layout has no header row, so each cell displays its column's heading.
for (const table of selectAll("table")) {
  const headings = selectAll("th", table).map((header) => header.textContent);
  for (const cell of selectAll("td:not(.wide)", table)) cell.dataset.heading = headings[cell.cellIndex];
}
const [rulesSection, labelsSection] = ["#rules", "#labels"].map((id) => document.querySelector(id));
const renderRules = initializeTable(rulesSection, "rule", initializeGraph(rulesSection));
if (labelsSection) initializeTable(labelsSection, "label");

function scrollToFragment() {
  renderRules();
  const target = document.getElementById(location.hash.slice(1));
  target?.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
}

addEventListener("hashchange", scrollToFragment);
// In a notebook's iframe, the default action of a fragment link would load the notebook's URL.
for (const link of selectAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    if (location.hash === link.hash) scrollToFragment(); // an unchanged fragment fires no event
    else location.hash = link.hash;
  });
}
