// The results as files, with the first columns of fgvc-classify.

export function downloadJson(cards) {
  const results = cards.map(({ file, answer, error }) => ({ path: file.name, ...answer, error }));
  save("results.json", "application/json", JSON.stringify({ results }));
}

export function downloadCsv(cards) {
  const rows = cards.map(({ file, answer, error }) => {
    const top = answer?.predictions[0];
    return [file.name, top?.label, top?.probability.toFixed(6), answer?.unknown, error];
  });
  const lines = [["path", "label", "probability", "unknown", "error"], ...rows].map((row) => row.map(cell).join(","));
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
