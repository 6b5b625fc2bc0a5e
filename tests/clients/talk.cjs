// talk.cjs CLIENT BASE_URL MODEL TURNS: a conversation whose history is kept short.
const { Anthropic } = require("@anthropic-ai/sdk");

async function talk(client, baseURL, model, count) {
  const api = new Anthropic({ baseURL, apiKey: "a", maxRetries: 0 }).messages;
  const tools = [{ name: "read", input_schema: { type: "object" } }];
  let turns = [];
  for (let number = 0; number < count; number++) {
    const turn = [{ role: "user", content: `Question ${number}.` }];
    turns = [...turns.slice(-2), turn];
    for (let reply; reply?.stop_reason !== "end_turn"; ) {
      const params = { model, max_tokens: 1024, tools, messages: turns.flat() };
      reply = await (client.endsWith("streaming") ? api.stream(params).finalMessage() : api.create(params));
      turn.push({ role: "assistant", content: reply.content });
      const results = reply.content
        .filter((block) => block.type === "tool_use")
        .map((call) => ({ type: "tool_result", tool_use_id: call.id, content: "Text." }));
      if (results.length) turn.push({ role: "user", content: results });
    }
  }
}

talk(...process.argv.slice(2));
