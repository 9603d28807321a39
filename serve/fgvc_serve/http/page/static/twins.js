// A photo that is added again keeps its one card.

/** For each file, any card that already shows it. One by one, so that few files are in memory. */
export async function twinsOf(files, cards) {
  const twins = [];
  for (const file of files) twins.push(await twinOf(file, cards));
  return twins;
}

/** Names alone do not tell: every camera has an IMG_0001. */
async function twinOf(file, cards) {
  for (const card of cards) if (card.file.name === file.name && (await shows(card, file))) return card;
}

async function shows(card, file) {
  const [old, fresh] = await Promise.all([card.file, file].map(bytesOf));
  if (old) return old.length === fresh?.length && old.every((byte, index) => byte === fresh[index]);
  // The card's file has moved or changed since.
  return !card.answer || (card.file.size === file.size && card.file.lastModified === file.lastModified);
}

const bytesOf = (file) => file.arrayBuffer().then((buffer) => new Uint8Array(buffer), () => null);
