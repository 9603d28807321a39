// Calls to the server, and the curl lines that match them.

const KEY = "fgvc-api-key";
const RETRIES = 10;

export class Refusal extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export async function call(route, body, signal) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  for (let attempt = 0; ; attempt++) {
    const response = await fetch(route, { method: body ? "POST" : "GET", headers, body, signal });
    if (response.ok) return response;
    if (response.status !== 503 || attempt === RETRIES) {
      // A proxy in front of the server may answer with a page of its own.
      const problem = await response.json().catch(() => ({}));
      throw new Refusal(problem.detail ?? `The server answered ${response.status}.`, problem.code);
    }
    const seconds = Number(response.headers.get("Retry-After")) || 1;
    await new Promise((done) => setTimeout(done, 1000 * seconds));
  }
}

/** A request for one photo, or for a pair. */
export function request(model, files) {
  const query = new URLSearchParams({ model, explain: true });
  const route = `classify${files.length === 2 ? "/pair" : ""}?${query}`;
  const fields = files.map((file, index) => [index ? "partner" : "file", file]);
  return {
    async send(signal) {
      const form = new FormData();
      for (const [name, file] of fields) form.append(name, file, "photo");
      return (await call(route, form, signal)).json();
    },
    curl: [
      "curl",
      ...(hasKey() ? ['-H "Authorization: Bearer $FGVC_API_KEY"'] : []),
      ...fields.map(([name, file]) => `-F ${forShell(`${name}=@${forCurl(file.name)}`)}`),
      forShell(new URL(route, document.baseURI).href),
    ].join(" "),
  };
}

const forCurl = (name) => (/^\w[\w.-]*$/.test(name) ? name : `"${name.replace(/["\\]/g, "\\$&")}"`);
const forShell = (word) => (/^[\w=@.-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
