// Trades a token for a session.

import { signIn } from "../api.js";
import { fill, tags } from "../dom.js";
import { notice, prose } from "../parts/messages.js";

const { button, div, form, h1, input, label, p } = tags;

export function signInPage(onSignedIn) {
  const token = input({
    id: "token",
    type: "password",
    autocomplete: "current-password",
    placeholder: "oc_…",
    pattern: String.raw`\s*[!-~]+\s*`,
    title: "A token has only plain letters, digits and signs.",
    required: true,
    autofocus: true,
  });
  const refusal = div({});

  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn(token.value.trim());
      onSignedIn();
    } catch (error) {
      fill(refusal, notice("error", prose(error.message)));
      token.select();
    }
  }

  return form(
    { class: "panel sign-in", onsubmit },
    h1({}, "Sign in"),
    p({ class: "quiet" }, "Train language models on your team's shared GPU."),
    div({ class: "field" }, label({ for: "token" }, "Your token"), token),
    refusal,
    button({ class: "primary" }, "Sign in"),
    p(
      { class: "quiet small" },
      prose("No token? Ask whoever runs this server. If that is you, it is in `admin.token`, in the server's home."),
    ),
  );
}
