// The results as files, with the first columns of fgvc-classify.

const COLUMNS = ["path", "label", "probability", "unknown", "error", "model", "version", "variant", "box"];

const result = ({ file, box, answer, error, waiting }) => ({ path: file.name, box, ...answer, error: waiting ? "Not classified yet." : error });

export function downloadJson(cards) {
  save("results.json", "application/json", JSON.stringify({ results: cards.map(result) }));
}

export function downloadCsv(cards) {
  const rows = cards.map(result).map((fields) => {
    const top = fields.predictions?.[0];
    // Without the brackets, a spreadsheet would take 100,200,300,400 for one number.
    const box = fields.box && `[${fields.box.join(", ")}]`;
    const row = { ...fields, box, label: top?.label, probability: top?.probability.toFixed(6) };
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
