// Text-to-speech through the broker's tts tool. The next sentence is fetched while the current one plays.

import { callApi } from "../api.js";
import { renderIcon } from "../icons.js";
import { renderButton } from "../ui.js";

async function speakText(text, context, signal) {
  const { sentences } = await callApi("sentences", { text }, { signal });
  let playbackEnded;
  for (const sentence of sentences) {
    const { audio } = await callApi("speak", { text: sentence }, { signal });
    const buffer = await context.decodeAudioData(Uint8Array.from(atob(audio), (byte) => byte.charCodeAt(0)).buffer);
    await playbackEnded;
    signal.throwIfAborted();
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    playbackEnded = new Promise((resolve) => {
      source.onended = resolve;
      signal.addEventListener("abort", resolve);
    });
    source.start();
  }
  await playbackEnded;
}

/** Return `createButton(getText)`, which creates a reply's button, and `stop()`. One reply plays at a time. */
export function createSpeechPlayer(page) {
  let activeController;
  const stop = () => activeController?.abort();
  page.signal.addEventListener("abort", stop);

  async function startPlayback(element, text) {
    stop();
    const controller = (activeController = new AbortController());
    const context = new AudioContext(); // created in the click handler, as the autoplay policy requires
    const setPlaying = (isPlaying) => {
      element.ariaPressed = String(isPlaying);
      element.replaceChildren(renderIcon(isPlaying ? "stop" : "speaker"));
    };
    controller.signal.addEventListener("abort", () => {
      context.close();
      setPlaying(false);
    });
    setPlaying(true);
    try {
      await page.requireCapability("speech");
      await speakText(text, context, controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) page.showError(error);
    }
    controller.abort();
  }

  function createButton(getText) {
    const handleClick = () => void (element.ariaPressed === "true" ? stop() : startPlayback(element, getText()));
    const element = renderButton(renderIcon("speaker"), handleClick, {
      variant: "quiet",
      "aria-label": "Read aloud",
      title: "Read aloud",
      "aria-pressed": false,
    });
    return element;
  }
  return { createButton, stop };
}
