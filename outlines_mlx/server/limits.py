"""Sizes past which a request is refused. Those of constraints are in `outlines_mlx.limits`."""

BODY_BYTES = 4 << 20
# With the data of pictures, for a model that reads them.
BODY_BYTES_WITH_PICTURES = 32 << 20
BODY_SECONDS = 60
# The bodies of all open requests; and those among them that are large, as tokenising one of the
# largest takes most of a gigabyte.
QUEUED_BYTES = 64 << 20
LARGE_BODY_BYTES = 256 << 10
QUEUED_LARGE_BYTES = 12 << 20
# A small file can unpack to hundreds of megabytes, which are held until it has been encoded.
QUEUED_PICTURES = 32
SAMPLES = 128
MESSAGES = 2048
# Prompts times `n`: in one request, and in all the requests that are waiting or running.
CHOICES_PER_REQUEST = 256
QUEUED_CHOICES = 1024
TOP_LOGPROBS = 20
# Log-probabilities of tokens and their alternatives: in one request, and in all.
SCORES_PER_REQUEST = 1 << 20
QUEUED_SCORES = 3 << 20
LARGE_REPLY_SCORES = 50_000
SOURCE_CHARACTERS = 500_000
SOURCE_SPANS = 100  # That are listed for one field.
STOP_STRINGS = 64
STOP_LENGTH = 256
TOOLS = 128
TEMPLATE_VARIABLES = 64
# Fewer than the library takes, because every reply lists them all.
RANKED_CHOICES = 5000
DOCUMENTS = 1000  # To rerank.
# Of typed questions: the options of one, and of all in a request.
QUESTIONS = 400
DECISION_CHOICES = 255
DECISION_OPTIONS = 10_000
