// The results as files, with the first columns of fgvc-classify.

const COLUMNS = ["path", "label", "probability", "unknown", "error", "model", "version", "variant"];

const result = ({ file, answer, error, waiting }) => ({ path: file.name, ...answer, error: waiting ? "Not classified yet." : error });

export function downloadJson(cards) {
  save("results.json", "application/json", JSON.stringify({ results: cards.map(result) }));
}

export function downloadCsv(cards) {
  const rows = cards.map(result).map((fields) => {
    const top = fields.predictions?.[0];
    const row = { ...fields, label: top?.label, probability: top?.probability.toFixed(6) };
    return COLUMNS.map((column) => row[column]);
  });
  const lines = [COLUMNS, ...rows].map((row) => row.map(cell).join(","));
  save("results.csv", "text/csv", `\ufeff${lines.join("\r\n")}\r\n`);
}

/** A spreadsheet would run a cell that begins like a formula. */
function cell(value) {
  const text = String(value ?? "").replace(/^(?=[\t\r]|\s*[=+\-@])/, "'");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function save(name, type, content) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(new Blob([content], { type })) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
