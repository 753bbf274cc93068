// @ts-check
// All that the pages need beyond HTML. They ask for it with attributes:
//
//   data-post, data-delete  on a form or its button: the API path that gets the form's fields as JSON
//   data-body               that JSON, ready made
//   data-within             the field of that JSON which holds the form's
//   data-confirm            ask first, with this text; data-typed is a name to type out
//   data-preview            an API path that is asked as the question opens; {field} in that stands for a field of the reply
//   data-keep               the field of that reply which goes with the call, so that it does what was shown
//   data-next, data-done    where to go and what to say afterwards; {field} stands for a field of the reply
//   data-go                 on a form: a page to open; {field} stands for a field of the form
//   data-needs, data-all    a form needs one of these boxes ticked; a box ticks them all
//   data-address            what the history keeps in place of the POST that led to this page
//   data-open, data-close   open the dialog with this id; close the one around
//   data-live               make this element like its namesake, every data-refresh milliseconds of <main>
//   data-source             ask this address for the namesakes, and not the page's own
//   data-verdict            hide this element while the page is out of date
//   data-pulse              this badge says whether the page is live
//
// Text from the cluster enters the page only as textContent, or as elements that the server has escaped.
'use strict';

/** A page that nobody touches for this long stops asking for updates. */
const IDLE_MS = 60 * 60 * 1000;
/** A page is out of date once an update has taken this many of its intervals. */
const LATE_INTERVALS = 4;

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @returns {T}
 */
function find(selector, type) {
  const element = document.querySelector(selector);
  if (!(element instanceof type)) throw new Error(`the page lacks ${selector}`);
  return element;
}

/** @param {string} text @param {boolean} [failed] A failure stays until it is dismissed. */
function toast(text, failed = false) {
  const box = find('#toast', HTMLElement);
  box.textContent = text;
  box.classList.toggle('failed', failed);
  if (!failed) setTimeout(() => box.textContent === text && toast('', true), 5000);
}

/** @param {string} pattern @param {Record<string, unknown>} fields @param {(text: string) => string} encode */
function fill(pattern, fields, encode) {
  return pattern.replace(/\{(\w+)\}/g, (_, name) => encode(String(fields[name] ?? '').trim()));
}

/** Writes a number field's value as JSON. What a double would round stays text, which the API refuses. @param {string} value */
function numberJSON(value) {
  if (/^-?\d+$/.test(value)) return String(BigInt(value));
  return JSON.stringify(Number.isSafeInteger(Number(value)) ? Number(value) : value);
}

/** Returns the JSON of each field. None is parsed, so that numbers beyond 2^53 stay exact. @param {HTMLFormElement} form */
function fieldsOf(form) {
  /** @type {Map<string, string>} */
  const fields = new Map();
  for (const field of /** @type {Iterable<HTMLInputElement>} */ (form.elements)) {
    const { name, value, type } = field;
    if (!name || value === '') continue;
    if (type === 'checkbox') fields.set(name, JSON.stringify(new FormData(form).getAll(name)));
    else if (type === 'number') fields.set(name, numberJSON(value));
    else if ('json' in field.dataset) fields.set(name, value);
    else if ('lines' in field.dataset) fields.set(name, JSON.stringify(value.split('\n').filter((line) => line.trim())));
    else fields.set(name, JSON.stringify(value));
  }
  return fields;
}

/** @param {HTMLFormElement} form @param {Map<string, string>} fields */
function bodyOf(form, fields) {
  const { body, within } = form.dataset;
  const members = [...fields].map(([name, json]) => `${JSON.stringify(name)}:${json}`);
  const object = `{${[body?.trim().slice(1, -1), ...members].filter(Boolean).join()}}`;
  return within ? `{${JSON.stringify(within)}:${object}}` : object;
}

/** @param {string} path @returns {Promise<Record<string, unknown>>} It fails with a text to show. */
async function previewOf(path) {
  const response = await fetch(`/api/v1${path}`).catch(() => Promise.reject('The console did not answer.'));
  if (response.status === 401) location.reload(); // which leads to the login, and back
  const reply = await response.json();
  return response.ok ? reply : Promise.reject(reply.message);
}

/** Counts the questions, so that a preview which comes late is not taken for that of the next. */
let questions = 0;

/** @param {HTMLElement} button @param {DOMStringMap} options @param {Map<string, string>} fields @returns {Promise<boolean>} */
function confirmed(button, { confirm = '', typed = '', preview = '', keep = '' }, fields) {
  const dialog = find('#confirm', HTMLDialogElement);
  const yes = find('#confirm-yes', HTMLButtonElement);
  const input = find('#confirm-typed input', HTMLInputElement);
  find('#confirm-title', HTMLElement).textContent = `${button.textContent}?`;
  const text = find('#confirm-text', HTMLElement);
  text.textContent = preview ? 'Counting…' : confirm;
  find('#confirm-typed', HTMLElement).hidden = !typed;
  find('#confirm-typed code', HTMLElement).textContent = typed;
  yes.textContent = button.textContent;
  yes.className = button.classList.contains('danger') ? 'danger' : 'primary';
  input.value = dialog.returnValue = '';
  const question = ++questions;
  let shown = !preview;
  const enable = () => (yes.disabled = !shown || input.value.trim() !== typed);
  input.oninput = enable;
  enable();
  if (preview) {
    previewOf(preview).then((reply) => {
      if (question !== questions) return;
      const kept = reply[keep];
      fields.set(keep, JSON.stringify(kept));
      shown = !Array.isArray(kept) || kept.length > 0;
      text.textContent = shown ? fill(confirm, reply, String) : 'None is left.';
      enable();
    }, (why) => question === questions && (text.textContent = String(why)));
  }
  dialog.showModal();
  // The event of an earlier closing can arrive after the dialog has opened again.
  return new Promise((resolve) => (dialog.onclose = () => dialog.open || resolve(dialog.returnValue === 'yes')));
}

/** @param {HTMLFormElement} form @param {HTMLElement} button @param {DOMStringMap} options */
async function callAPI(form, button, options) {
  const fields = fieldsOf(form);
  if (options.needs && !new FormData(form).has(options.needs)) return toast('Tick at least one first.');
  if (form.ariaBusy || (options.confirm && !(await confirmed(button, options, fields)))) return;
  form.ariaBusy = 'true';
  let failure = 'The console did not answer, so this may or may not have happened. Reload the page to see.';
  try {
    const query = options.delete && options.keep ? `?${options.keep}=${encodeURIComponent(JSON.parse(fields.get(options.keep) ?? ''))}` : '';
    const response = await fetch(`/api/v1${options.post ?? options.delete}${query}`, {
      method: options.post ? 'POST' : 'DELETE',
      headers: { 'Content-Type': 'application/json' },
      body: options.post && bodyOf(form, fields),
    });
    if (response.status === 401) return location.reload(); // which leads to the login, and back
    const reply = await response.json();
    if (response.ok) {
      const rest = reply.failures?.length ? ` ${reply.failures.length} failed: ${reply.failures[0].error}` : '';
      sessionStorage.setItem('done', fill(options.done ?? '', reply, String) + rest);
      return options.next ? location.assign(fill(options.next, reply, encodeURIComponent)) : location.reload();
    }
    failure = reply.message;
  } catch {
    // The text above stands.
  }
  form.ariaBusy = null;
  const alert = form.querySelector('[role=alert]');
  if (!(alert instanceof HTMLElement && alert.isConnected)) return toast(failure, true);
  alert.textContent = failure;
  alert.hidden = false;
}

/** Gives each cell the name of its column, which a narrow screen shows beside it. @param {ParentNode} root */
function labelCells(root) {
  for (const table of root.querySelectorAll('table')) {
    const names = [...(table.tHead?.rows[0]?.cells ?? [])].map((cell) => cell.textContent?.trim() ?? '');
    table.classList.add('labelled');
    for (const cell of table.querySelectorAll('td')) if (cell.colSpan === 1) cell.dataset.column = cell.textContent?.trim() ? names[cell.cellIndex] ?? '' : '';
  }
}

/**
 * Says what a node stands for. One is only ever changed into another of the same identity, so a link or a button
 * that has the focus never comes to do something else.
 * @param {Node} node
 */
function identity(node) {
  if (!(node instanceof HTMLElement)) return node.nodeName;
  const { post, delete: remove, body, open } = node.dataset;
  const parts = [node.nodeName, node.getAttribute('id'), node.getAttribute('href'), post, remove, body, open];
  if (node.matches('form')) parts.push(...[...node.querySelectorAll('[type=hidden]')].map((field) => field.outerHTML));
  if (node.matches('tr')) parts.push(node.firstElementChild?.textContent, node.querySelector('a')?.getAttribute('href'));
  if (node.matches('.card, .note')) parts.push(node.classList[0]);
  return JSON.stringify(parts);
}

/**
 * Makes a node like a fresh one, and touches only what differs. So the focus, a selection, typed text and scrolling
 * all outlast an update.
 * @param {Node} node @param {Node} fresh
 */
function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (!(node instanceof Element && fresh instanceof Element)) return void (node.nodeValue = fresh.nodeValue);
  if (node.matches('output, form [role=alert]')) return; // this script writes them
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === 'aria-busy' || name === 'open' || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const spare = Map.groupBy([...node.childNodes].reverse(), identity);
  const children = [...fresh.childNodes].map((child) => {
    const kept = spare.get(identity(child))?.pop();
    if (kept) patch(kept, child);
    return kept ?? child;
  });
  for (const gone of [...spare.values()].flat()) gone.remove();
  // Moving an element would end its selection and scrolling, so the text between elements gives way.
  let next = node.firstChild;
  for (const child of children) {
    while (child instanceof Element && child.parentNode === node && next && !(next instanceof Element)) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

/** Returns the list of messages that holds still, so that one of them can be clicked. A touch leaves no pointer behind. */
function heldList() {
  return byTouch ? null : document.querySelector('[data-live] .messages:hover');
}

/** @returns {Promise<string>} why the page is out of date, if it is */
async function refresh() {
  try {
    const source = document.querySelector('[data-source]')?.getAttribute('data-source') ?? location.href;
    const response = await fetch(source, { signal: AbortSignal.timeout(35000) });
    if (response.redirected) location.reload(); // the session has ended
    const page = new DOMParser().parseFromString(await response.text(), 'text/html');
    if (document.getElementById('failed')) {
      if (response.status !== 503) location.reload();
    } else if (!response.ok) {
      return page.querySelector('#failed p')?.textContent ?? response.statusText;
    }
    const focused = document.activeElement;
    for (const region of document.querySelectorAll('[data-live]')) {
      const fresh = page.getElementById(region.id);
      if (!fresh) return page.querySelector('main > [role=alert]:not([hidden])')?.textContent ?? 'reload the page';
      if (region.contains(heldList())) continue;
      region.dispatchEvent(new CustomEvent('refresh', { detail: fresh, bubbles: true }));
      labelCells(fresh);
      patch(region, fresh);
    }
    if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row has moved
    return '';
  } catch {
    return 'the console does not answer';
  }
}

let touched = Date.now();
let byTouch = false;

function showPulse() {
  const state = document.body.classList.contains('stale') ? 'not updating' : heldList() ? 'held under the pointer' : 'live';
  for (const badge of document.querySelectorAll('[data-pulse]')) {
    if (badge.textContent !== state) badge.textContent = state;
    badge.className = `badge ${state === 'live' ? 'good' : 'warning'}`;
  }
}

/** @param {string} why Empty if the page is up to date. @param {Date} updated */
function showStale(why, updated) {
  const note = find('#stale', HTMLElement);
  const text = why && `Not updated since ${updated.toISOString().slice(11, 19)} UTC, so how things stand is unknown: ${why}`;
  if (note.textContent !== text) note.textContent = text;
  note.hidden = !why;
  document.body.classList.toggle('stale', why !== '');
  showPulse();
}

/** Asks once at a time, less often after a failure, and not at all while the page is hidden or idle. @param {number} interval */
async function keepFresh(interval) {
  for (let wait = interval, updated = new Date(), why = ''; ; ) {
    await new Promise((resolve) => setTimeout(resolve, wait));
    if (document.hidden) continue;
    const idle = Date.now() - touched > IDLE_MS;
    const late = setTimeout(() => showStale(why || 'the answer is slow to come', updated), LATE_INTERVALS * interval);
    why = idle ? 'nobody has used this page for an hour; move the pointer or press a key' : await refresh();
    clearTimeout(late);
    if (!why) updated = new Date();
    wait = why && !idle ? Math.min(wait * 2, 10000) : interval;
    showStale(why, updated);
  }
}

// Before the page is drawn, so that it does not flash in the other theme.
document.documentElement.dataset.theme = localStorage.getItem('theme') ?? '';

function switchTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === 'dark' : matchMedia('(prefers-color-scheme: dark)').matches;
  localStorage.setItem('theme', (root.theme = dark ? 'light' : 'dark'));
}

addEventListener('submit', (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const button = event.submitter ?? form;
  const options = { ...form.dataset, ...button.dataset };
  if (options.go) location.assign(fill(options.go, Object.fromEntries(new FormData(form)), encodeURIComponent));
  else if (options.post || options.delete) callAPI(form, button, options);
  else return;
  event.preventDefault();
});

// Leaves the empty fields of a search out of its address.
addEventListener('formdata', (event) => {
  const { formData } = /** @type {FormDataEvent} */ (event);
  const fields = [...formData];
  // A name may stand several times, and can only be deleted with all its values.
  for (const [name] of fields) formData.delete(name);
  for (const [name, value] of fields) if (value !== '') formData.append(name, value);
}, true);

addEventListener('click', ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  const { open, close, all, themeSwitch } = target.dataset;
  if (open) find(`#${open}`, HTMLDialogElement).showModal();
  if (close !== undefined) target.closest('dialog')?.close();
  if (themeSwitch !== undefined) switchTheme();
  if (target.id === 'toast') toast('', true);
  if (all && target instanceof HTMLInputElement) {
    for (const box of document.getElementsByName(all)) /** @type {HTMLInputElement} */ (box).checked = target.checked;
  }
});

addEventListener('keydown', (event) => {
  touched = Date.now();
  if (event.key === 'Escape') toast('', true);
  const search = document.querySelector('[data-search]');
  if (event.key === '/' && search instanceof HTMLElement && !document.activeElement?.matches('input, textarea, select')) {
    event.preventDefault();
    search.focus();
  }
});

addEventListener('pointermove', ({ target }) => {
  touched = Date.now();
  const readout = target instanceof SVGElement && target.closest('.plot')?.querySelector('output');
  if (readout) readout.textContent = target.dataset.label ?? '';
});

for (const type of /** @type {const} */ (['pointerover', 'pointerout'])) {
  addEventListener(type, ({ pointerType }) => {
    byTouch = pointerType === 'touch';
    showPulse();
  });
}

// A bar shows while the next page loads. A download, or the way back, must not leave it there.
addEventListener('beforeunload', () => {
  document.body.ariaBusy = 'true';
  setTimeout(() => (document.body.ariaBusy = null), 30000);
});
addEventListener('pageshow', () => document.querySelectorAll('[aria-busy]').forEach((element) => (element.ariaBusy = null)));

addEventListener('DOMContentLoaded', () => {
  toast(sessionStorage.getItem('done') ?? '');
  sessionStorage.removeItem('done');
  labelCells(document);
  const address = document.querySelector('[data-address]')?.getAttribute('data-address');
  if (address) history.replaceState(null, '', address);
  const interval = Number(find('main', HTMLElement).dataset.refresh);
  if (interval) keepFresh(interval);
});
