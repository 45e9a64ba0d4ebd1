// Dictation: the page records audio and the broker's whisper tool transcribes it. No browser speech service is used.

import { callApi, ApiError } from "../api.js";
import { renderIcon } from "../icons.js";
import { renderButton } from "../ui.js";

const SAMPLE_RATE_HZ = 16000;
const MAX_RECORDING_SECONDS = 120;
const WAV_HEADER_BYTES = 44;
const MICROPHONE_ERRORS = {
  NotAllowedError: [
    "The browser may not use the microphone.",
    "Allow it for this page, by the icon in the address bar, and try again.",
  ],
  NotFoundError: ["There is no microphone.", "Connect one, and try again."],
};

async function openMicrophone() {
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: { channelCount: 1 } });
  } catch (error) {
    throw new ApiError(
      ...(MICROPHONE_ERRORS[error.name] ?? [
        `The microphone did not start: ${error.message}`,
        "Close what else uses it, and try again.",
      ]),
    );
  }
}

/** Record until `stopRequested` resolves or MAX_RECORDING_SECONDS elapse. `onProgress` receives the elapsed seconds. */
async function recordAudio(stopRequested, onProgress) {
  const stream = await openMicrophone();
  const context = new AudioContext(); // uses the device's sample rate, the only one to which Firefox connects a microphone
  const chunks = [];
  let length = 0;
  try {
    await context.audioWorklet.addModule("/static/pages/chat-worklet.js");
    const node = new AudioWorkletNode(context, "recorder", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
    });
    const source = context.createMediaStreamSource(stream);
    source.connect(node);
    await new Promise((resolve) => {
      stopRequested.then(resolve);
      node.port.onmessage = ({ data }) => {
        if (length + data.length >= MAX_RECORDING_SECONDS * context.sampleRate) return resolve();
        chunks.push(data);
        onProgress((length += data.length) / context.sampleRate);
      };
    });
    node.port.onmessage = null;
    source.disconnect();
  } finally {
    for (const track of stream.getTracks()) track.stop();
    context.close();
  }
  if (!length) return null;
  const recording = new AudioBuffer({ length, sampleRate: context.sampleRate });
  chunks.reduce((offset, chunk) => (recording.copyToChannel(chunk, 0, offset), offset + chunk.length), 0);
  return recording;
}

/** Encode `samples` as 16-bit mono WAV. */
function encodeWav(samples, rate) {
  const view = new DataView(new ArrayBuffer(WAV_HEADER_BYTES + 2 * samples.length));
  new Uint8Array(view.buffer).set(new TextEncoder().encode("RIFF....WAVEfmt ....................data"));
  for (const [offset, value] of [
    [4, view.byteLength - 8],
    [16, 16],
    [24, rate],
    [28, 2 * rate],
    [40, 2 * samples.length],
  ])
    view.setUint32(offset, value, true);
  for (const [offset, value] of [
    [20, 1],
    [22, 1],
    [32, 2],
    [34, 16],
  ])
    view.setUint16(offset, value, true); // PCM, channels, bytes, bits
  samples.forEach((sample, offset) =>
    view.setInt16(WAV_HEADER_BYTES + 2 * offset, Math.max(-1, Math.min(1, sample)) * 0x7fff, true),
  );
  return view.buffer;
}

async function encodeBase64Wav(recording) {
  // decodeAudioData resamples with an anti-aliasing filter; playing a buffer at another rate does not.
  const resampled = await new OfflineAudioContext(1, 1, SAMPLE_RATE_HZ).decodeAudioData(
    encodeWav(recording.getChannelData(0), recording.sampleRate),
  );
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([encodeWav(resampled.getChannelData(0), SAMPLE_RATE_HZ)]));
  await new Promise((resolve) => (reader.onloadend = resolve));
  return reader.result.slice(reader.result.indexOf(",") + 1);
}

/** Create the microphone button. `page` has `requireCapability`, `setStatus`, `showError` and `signal`. */
export function createDictationButton(page, insertText) {
  let stopRecording = null;
  const control = renderButton(renderIcon("microphone"), () => void (stopRecording ?? dictate)(), {
    "aria-label": "Dictate",
    title: "Dictate",
    "aria-pressed": false,
  });
  page.signal.addEventListener("abort", () => stopRecording?.());

  async function dictate() {
    const stopRequested = new Promise((resolve) => (stopRecording = resolve));
    try {
      await page.requireCapability("dictation");
      control.ariaPressed = "true";
      const recording = await recordAudio(stopRequested, (seconds) =>
        page.setStatus(`Listening, ${Math.floor(seconds)} s. Press the microphone to finish.`),
      );
      control.ariaPressed = "false";
      if (page.signal.aborted) return;
      page.setStatus("Writing it down…");
      const { text } = recording ? await callApi("dictate", { audio: await encodeBase64Wav(recording) }) : {};
      if (!text) throw new ApiError("No speech was heard.", "Check which microphone the browser uses, and try again.");
      insertText(text);
    } catch (error) {
      page.showError(error);
    } finally {
      stopRecording = null;
      control.ariaPressed = "false";
      page.setStatus("");
    }
  }
  return control;
}
