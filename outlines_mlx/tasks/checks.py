"""Options that would have no effect are refused, never ignored."""

from collections.abc import Mapping

from ..chat.prompts import PromptEncoder
from ..constraints.constraint import Language
from ..options import Options
from ..policies.priors import prior_scores


def check_options(options: Options, language: Language | None, encoder: PromptEncoder) -> None:
    """Refuse options that this model, or this kind of output, cannot honour."""
    context_length, width = encoder.context_length, encoder.vocabulary.width
    encoder.check_options(options)
    if options.stride and context_length and options.stride > context_length:
        raise ValueError(f"stride must be at most the context length, {context_length:,}")
    if (token := max(options.logit_bias, default=0)) >= width:
        raise ValueError(f"logit_bias names token {token}, but ids end at {width - 1}")
    is_choice = bool(language and language.choices)
    if not is_choice and (options.end, options.by, options.prior) != (None, "sum", None):
        raise ValueError("end, by and prior apply to choices only")
    if options.rank_fields and not (options.tools or (language and language.is_json)):
        raise ValueError("rank_fields applies to JSON output types only, and to tools")
    has_values = options.tools or (language and (language.is_json or language.is_quote))
    if options.source is not None and not has_values:
        raise ValueError("source applies to quotes and to JSON output types only")
    if options.tools and options.tool_choice == "required" and language:
        raise ValueError("a required tool call excludes an output type")
    if options.tools and options.logits_processors:
        raise ValueError("logits_processors work token by token, but tools are ranked whole")
    if options.logits_processors and (is_choice or options.rank_fields):
        raise ValueError(
            "logits_processors work token by token, so they cannot steer a ranking of whole "
            "choices; use logit_bias or prior"
        )
    if (penalty := options.penalty) and is_choice and options.thinking is None:
        raise ValueError(f"{penalty} works token by token, but choices are ranked whole")
    if options.prior == "batch":
        raise ValueError('prior="batch" is for rank_batch; elsewhere use estimate_prior')
    if language and isinstance(options.prior, Mapping):
        prior_scores(options.prior, language.choices)
    elif options.prior is not None and options.tools:
        raise ValueError("with tools, a prior must be scores, as estimate_prior gives them")
