"""The two functions and their queues, as both the CDK stack and the loopback stack set them up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Function:
    name: str
    handler: str
    memory_mb: int
    timeout_s: int
    batch_size: int
    ships_model: bool

    @property
    def visibility_timeout_s(self) -> int:
        """As AWS advises. On a FIFO queue it is also how long a failure stalls the site."""
        return 6 * self.timeout_s


BROKER = Function("broker", "pandfog_functions.broker.handler.handler", 512, 5, batch_size=10, ships_model=False)
INFERENCE = Function("inference", "pandfog_functions.inference.handler", 1769, 30, batch_size=1, ships_model=True)
FUNCTIONS = {function.name: function for function in (BROKER, INFERENCE)}
TABLE_KEY = "site"
