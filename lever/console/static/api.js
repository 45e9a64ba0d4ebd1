// Holds the session token, and calls the broker's admin methods.

const SESSION_STORAGE_KEY = "lever-session";
const NEW_LINK_HINT = "Run `lever console` in the instance's folder for a new link.";

export class ApiError extends Error {
  /** `status` is the HTTP status, or 0 if there was no response. */
  constructor(message, hint, status) {
    super(message);
    Object.assign(this, { cause: message, fix: hint, status });
  }
}

/** Read `key`, or write it if `value` is defined. Return null if the browser has disabled the storage. */
export function accessStorage(storageName, key, value) {
  try {
    return value === undefined ? window[storageName].getItem(key) : window[storageName].setItem(key, value);
  } catch {
    return null;
  }
}

function loadSessionToken() {
  const meta = document.querySelector(`meta[name="${SESSION_STORAGE_KEY}"]`);
  const token =
    meta?.content ??
    accessStorage("sessionStorage", SESSION_STORAGE_KEY) ??
    accessStorage("localStorage", SESSION_STORAGE_KEY);
  if (meta) accessStorage("localStorage", SESSION_STORAGE_KEY, token);
  if (token) accessStorage("sessionStorage", SESSION_STORAGE_KEY, token);
  meta?.remove();
  history.replaceState(null, "", `/${location.hash}`);
  return token;
}

const token = loadSessionToken();

export const session = { role: null, name: "", isOwner: false };

export function fetchWithToken(path, options = {}) {
  return fetch(path, { ...options, headers: { ...options.headers, Authorization: `Bearer ${token}` } });
}

export async function callApi(method, body = {}, { signal, reviver } = {}) {
  const sessionExpiredError = new ApiError("This link was used already, or its session has ended.", NEW_LINK_HINT, 401);
  if (!token) throw sessionExpiredError;
  const options = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  };
  let response, text;
  try {
    response = await fetchWithToken(`/api/${method}`, options);
    text = await response.text();
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new ApiError("The broker is not answering.", "Start it with `lever up`, then run `lever console`.", 0);
  }
  if (response.ok) return JSON.parse(text, reviver);
  if (response.status === 401) throw sessionExpiredError;
  const errorBody = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : {};
  throw new ApiError(
    errorBody.cause ?? `The broker answered with status ${response.status}.`,
    errorBody.fix,
    response.status,
  );
}

export async function openSession() {
  const { role, name } = await callApi("session");
  Object.assign(session, { role, name, isOwner: role === "owner" });
}
