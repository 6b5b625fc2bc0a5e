// Parses each text of the JSON list on standard input with Mermaid's own parser.
const { JSDOM } = require("jsdom");

globalThis.window = new JSDOM("").window;
globalThis.document = window.document;
import(`${process.env.NODE_PATH}/mermaid/dist/mermaid.core.mjs`).then(async ({ default: mermaid }) => {
  for (const text of JSON.parse(require("fs").readFileSync(0, "utf8"))) await mermaid.parse(text);
});
