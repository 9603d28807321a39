// Calls to the server, and the curl lines that match them.

// Servers behind one proxy share an origin, and with it this storage.
const KEY = `fgvc-api-key ${new URL(".", document.baseURI).pathname}`;
const BUSY_RETRIES = 10;
const SILENCE_SECONDS = { GET: 10, POST: 60 };

/** `code` is the server's, or else `unreachable`, `model_changed` or none. */
export class Failure extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export const listModels = async () => (await json(await call("models"))).models;

export async function preview(file, signal) {
  await requireReadable(file);
  return call("preview", file, signal);
}

/** A request for one photo, a box in it, or a pair. `send` gives an answer for each photo. */
export function request(model, files, box) {
  const query = new URLSearchParams({ model: model.name, explain: true });
  const route = `classify${files.length === 2 ? "/pair" : ""}?${query}${box ? `&box=${box}` : ""}`;
  const fields = files.map((file, index) => [index ? "partner" : "file", file]);
  return {
    async send(signal) {
      await Promise.all(files.map(requireReadable));
      const form = new FormData();
      for (const [name, file] of fields) form.append(name, file, "photo");
      const body = await json(await call(route, form, signal));
      signal.throwIfAborted();
      const answers = body.results ?? [body];
      if (answers[0].version === model.version && answers[0].variant === model.variant) return answers;
      throw new Failure("Another version of the model answered.", "model_changed");
    },
    curl: [
      "curl",
      ...(hasKey() ? ['-H "Authorization: Bearer $FGVC_API_KEY"'] : []),
      ...fields.map(([name, file]) => `-F ${forShell(`${name}=@${forCurl(file.name)}`)}`),
      forShell(new URL(route, document.baseURI).href),
    ].join(" "),
  };
}

async function call(route, body, signal) {
  for (let attempt = 0; ; attempt++) {
    const reply = await exchange(route, body, signal);
    if (reply.status === 200) return reply.response;
    const { detail, code } = await json(reply.response).catch(() => ({}));
    const busy = reply.status === 429 || (reply.status === 503 && code);
    if (!busy || attempt === BUSY_RETRIES) throw detail ? new Failure(detail, code) : fromProxy(reply.status);
    const seconds = Number(reply.getResponseHeader("Retry-After")) || 1;
    await new Promise((done) => setTimeout(done, 1000 * seconds));
  }
}

/** Unlike `fetch`, this reports an upload's progress, which tells a slow line from a dead one. */
function exchange(route, body, signal) {
  signal?.throwIfAborted();
  const [http, method] = [new XMLHttpRequest(), body ? "POST" : "GET"];
  const abort = () => http.abort();
  let timer;
  const keepWaiting = () => {
    clearTimeout(timer);
    timer = setTimeout(abort, 1000 * SILENCE_SECONDS[method]);
  };
  return new Promise((resolve, reject) => {
    http.open(method, route);
    http.responseType = "blob";
    // `Authorization` is left free for a proxy's own sign-in.
    if (hasKey()) http.setRequestHeader("X-API-Key", sessionStorage.getItem(KEY));
    http.onloadstart = http.onprogress = http.upload.onprogress = keepWaiting;
    http.onload = () => resolve(http);
    http.onerror = () => reject(new Failure("The server cannot be reached.", "unreachable"));
    http.onabort = () => reject(new Failure("The server does not answer.", "unreachable"));
    signal?.addEventListener("abort", abort);
    http.send(body);
  }).finally(() => {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abort);
  });
}

async function json(blob) {
  try {
    return JSON.parse(await blob.text());
  } catch {
    throw new Failure("Something other than the server answered. If it is a proxy's sign-in, sign in from another tab.", "unreachable");
  }
}

function fromProxy(status) {
  if ([502, 503, 504].includes(status)) return new Failure(`The server cannot be reached: its proxy answered ${status}.`, "unreachable");
  if (status === 413) return new Failure("The server's proxy takes no photo this large. Send a smaller one, or raise the proxy's limit.");
  return new Failure(`The server's proxy answered ${status}. Its log has the cause.`);
}

/** Sending such a file fails just as if the server were down. */
async function requireReadable(file) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Failure("This cannot be read: it is a folder, or has moved or changed. Choose the photos themselves.");
  });
}

const forCurl = (name) => (/^\w[\w.-]*$/.test(name) ? name : `"${name.replace(/["\\]/g, "\\$&")}"`);
const forShell = (word) => (/^[\w=@.-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
