"""The functions and their queues, as both the CDK stack and the loopback stack set them up."""

from dataclasses import dataclass

from pandfog.fog.policy import INBOX_TRIES

HOUR_S, DAY_S = 3600, 86_400
DEAD_LETTER_RETENTION_S = 14 * DAY_S
TABLE_KEY = "site"


@dataclass(frozen=True, kw_only=True)
class Function:
    """The settings of a Lambda function and of the queue that feeds it."""

    name: str
    handler: str
    memory_mb: int
    timeout_s: int
    disk_mb: int = 512
    batch_size: int = 1
    receives_before_dead: int = 3
    retention_s: int = HOUR_S
    fifo: bool = False
    ships_model: bool = True

    def dead_letter_queue(self, fleet: str) -> str:
        return f"{fleet}-{self.name}-dead" + ".fifo" * self.fifo

    @property
    def visibility_timeout_s(self) -> int:
        """Six times the function's timeout, as AWS advises.

        On a FIFO queue it is also how long a failure stalls the site.
        """
        return 6 * self.timeout_s


BROKER = Function(
    name="broker",
    handler="pandfog_functions.broker.handler.handler",
    memory_mb=512,
    timeout_s=5,
    batch_size=10,
    fifo=True,
    ships_model=False,
)
INFERENCE = Function(
    name="inference", handler="pandfog_functions.inference.handler", memory_mb=1769, timeout_s=30
)
INBOX = Function(
    name="inbox",
    handler="pandfog_functions.inbox.handler",
    memory_mb=3008,  # the most that a new account may have
    timeout_s=300,
    disk_mb=6144,
    receives_before_dead=INBOX_TRIES + 3,
    retention_s=7 * DAY_S,
)
FUNCTIONS = {function.name: function for function in (BROKER, INFERENCE, INBOX)}
