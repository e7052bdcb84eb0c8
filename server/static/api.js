// The public API, as a signed-in browser calls it. server/sign_in.py says why a key goes with the cookie.

const KEY = "onecard-key";
const PAGE_SIZE = 1000;

/** The server's refusal, or with status 0 its silence. The message names the cause and the remedy. */
export class Problem extends Error {
  constructor(status, body) {
    super(body?.detail ?? (status ? `The server answered with status ${status}.` : "The server cannot be reached."));
    this.status = status;
  }
}

export const hasSession = () => localStorage.getItem(KEY) !== null;

export async function signIn(token) {
  const response = await request("POST", "v1/session", { headers: { Authorization: `Bearer ${token}` } });
  localStorage.setItem(KEY, (await response.json()).key);
}

export async function signOut() {
  await request("DELETE", "v1/session");
  forgetSession();
}

export function forgetSession() {
  localStorage.removeItem(KEY);
  sessionStorage.clear();
  location.reload();
}

export const jobPath = (id, rest = "") => `v1/jobs/${encodeURIComponent(id)}${rest}`;

export async function get(path, query) {
  return (await request("GET", address(path, query))).json();
}

export async function post(path, body, query) {
  return (await request("POST", address(path, query), { body: JSON.stringify(body) })).json();
}

/** Every page of a list. `cursor` is the field of an item that the next page starts after. */
export async function getAll(path, query, cursor = "id") {
  const items = [];
  for (let more = true; more;) {
    const page = await get(path, { ...query, limit: PAGE_SIZE, after: items.at(-1)?.[cursor] ?? query?.after });
    items.push(...page.data);
    more = page.has_more;
  }
  return items;
}

export async function getStart(path, bytes) {
  return (await request("GET", path, { headers: { Range: `bytes=0-${bytes - 1}` } })).text();
}

export const downloadLink = (path, query) => address(path, { ...query, key: localStorage.getItem(KEY) });

/** Not by `fetch`, which does not tell how far an upload has come. */
export function upload(file, columns, onProgress) {
  const form = new FormData();
  form.set("columns", JSON.stringify(columns));
  form.set("file", file);
  const sending = new XMLHttpRequest();
  sending.open("POST", "v1/datasets");
  sending.setRequestHeader("Onecard-Key", localStorage.getItem(KEY));
  sending.responseType = "json";
  sending.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  return new Promise((resolve, reject) => {
    sending.onloadend = () =>
      sending.status === 201 ? resolve(sending.response) : reject(refusal(sending.status, sending.response));
    sending.send(form);
  });
}

async function request(method, url, { headers, body } = {}) {
  const options = { method, body, headers: { "Onecard-Key": localStorage.getItem(KEY) ?? "", ...headers } };
  const response = await fetch(url, options).catch(() => Promise.reject(new Problem(0)));
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  return response;
}

function refusal(status, body) {
  if (status === 401 && hasSession()) forgetSession();
  return new Problem(status, body);
}

/** An array repeats its parameter, and null leaves it out. */
export function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values ?? []].flat().map((value) => [name, value]));
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}
