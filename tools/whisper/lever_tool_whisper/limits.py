"""The limits of lever-tool-whisper."""

from lever.captool import MIB

DEFAULT_MAX_AUDIO_SECONDS = 600  # default of --max-seconds
MAX_AUDIO_SECONDS = 7200  # upper bound of --max-seconds
MAX_BYTES_PER_SECOND = 48_000 * 2 * 4  # a file may be as large as the longest recording in 32-bit stereo at 48 kHz,
MAX_METADATA_BYTES = 16 * MIB  # and this much more, for tags and pictures
WAV_SAMPLE_RATES_HZ = range(4_000, 384_001)  # the sample rate of a WAV file
WAV_CHANNEL_COUNTS = range(1, 33)  # of a WAV file
MAX_WAV_CHUNKS = 256  # before the samples
DECODE_BASE_TIMEOUT_SECONDS = 20.0  # for ffmpeg to decode a file,
DECODE_TIMEOUT_PER_AUDIO_SECOND = 0.05  # and this much more for each second of --max-seconds
MAX_DECODE_MEMORY_BYTES = 1024 * MIB  # of address space, much of which its libraries take
MAX_VOCABULARY_TOKENS = 200  # the model reads at most 223 before the audio
MAX_MODEL_THREADS = 4  # that run the model, if there are as many cores
CANCEL_POLL_INTERVAL_SECONDS = 0.05  # between cancellation checks of a waiting call
