"""Language models, from a checkpoint to text. They need `pip install tensorkiln[llm]`.

>>> from tensorkiln import LLM, SamplingParams
>>> llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> llm.generate("The capital of France is", SamplingParams(temperature=0))[0].outputs[0].text
"""

from ._llm import LLM
from ._requests import CompletionOutput, Delta, Logprob, RequestOutput, SamplingParams

__all__ = ["LLM", "CompletionOutput", "Delta", "Logprob", "RequestOutput", "SamplingParams"]
