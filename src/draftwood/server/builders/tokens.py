"""How responses show tokens and list their log-probabilities."""

from collections.abc import Sequence

from draftwood.loading.loaded import LoadedModel
from draftwood.server.inference import Json

Logprobs = dict[int, float]  # a token and its alternatives, each with its log-probability
_MIN_LOGPROB = -9999.0  # JSON has no infinity


def finite(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)


def top_logprobs(candidates: Logprobs, count: int) -> Logprobs:
    """The `count` likeliest, in that order."""
    ranked = sorted(candidates.items(), key=lambda pair: (-pair[1], pair[0]))
    return {token: finite(logprob) for token, logprob in ranked[:count]}


class TokenFormatter:
    def __init__(self, loaded: LoadedModel) -> None:
        self.bytes, self._tokenizer = loaded.vocabulary.token_bytes, loaded.tokenizer

    def text(self, token: int) -> str:
        return self.bytes(token).decode(errors="backslashreplace")

    def count(self, text: str) -> int:
        """How many tokens the text has on its own."""
        return len(self._tokenizer.encode(text, len(text), add_special_tokens=False))

    def prompt_logprobs(
        self, prompt: Sequence[int], scores: Sequence[Logprobs | None], count: int
    ) -> list[Json | None]:
        """In vLLM's shape. A token that is not among the `count` likeliest has no rank."""
        listed: list[Json | None] = []
        for token, candidates in zip(prompt, scores, strict=True):
            if candidates is None:
                listed.append(None)
                continue
            ranks = {each: rank for rank, each in enumerate(top_logprobs(candidates, count), 1)}
            listed.append(
                {
                    str(each): {
                        "logprob": finite(candidates[each]),
                        "rank": ranks.get(each),
                        "decoded_token": self.text(each),
                    }
                    for each in (token, *ranks)
                }
            )
        return listed
