// Which part of a prompt is to blame when it does not fit the context.

import { post } from "../server/api.js";

export const OVERFLOW = "context_length_exceeded";

/** "system", "message", "both" of them together, "history", or null if it cannot be told. */
export async function tooLongPart({ model, messages }, contextSize, signal) {
  async function overflows(...some) {
    try {
      const counted = await post(
        "chat/completions/input_tokens",
        { model, messages: some },
        signal,
      );
      return counted.input_tokens >= contextSize;
    } catch (error) {
      if (error.code === OVERFLOW) return true;
      throw error;
    }
  }

  const system = messages.filter(({ role }) => role === "system");
  const message = messages.at(-1);
  const hasHistory = messages.length > system.length + 1;
  try {
    if (hasHistory && !(await overflows(...system, message))) return "history";
    if (!system.length) return "message";
    if (await overflows(...system, { role: "user", content: "." })) return "system";
    return (await overflows(message)) ? "message" : "both";
  } catch {
    return null;
  }
}
