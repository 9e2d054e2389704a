// Prompts that show speculation at its best, and where it has nothing to offer.

const QUEUE = `class JobQueue:
    """Hands out jobs, the most urgent first."""

    def __init__(self, limit=100):
        self.items = []
        self.limit = limit

    def push(self, job, priority):
        if len(self.items) >= self.limit:
            raise OverflowError("the queue is full")
        heapq.heappush(self.items, (priority, job))

    def pop(self):
        if not self.items:
            return None
        priority, job = heapq.heappop(self.items)
        return job`;

const NOTE =
  "The harbour libary opens at nine on weekdays and at ten on Saturdays. Members may borow up to " +
  "twelve books at a time, and may renew each of them twice unless another reader is waiting. " +
  "The reading room on the second floor is kept quiet, and the maps in its cabinets can be " +
  "requestd at the front desk.";

export const EXAMPLES = [
  {
    title: "Edit code",
    expect: "Most of the reply is already in the prompt. Expect a large gain.",
    prompt:
      "Rename `self.items` to `self.heap` everywhere, and reply with the whole updated class.\n\n" +
      "```python\n" +
      QUEUE +
      "\n```",
  },
  {
    title: "Fix a paragraph",
    expect: "Long stretches stay as they are, between the corrections.",
    prompt: `Correct the spelling of this text, and change nothing else.\n\n${NOTE}`,
  },
  {
    title: "Write something new",
    expect: "There is little to copy, so speculation should step aside.",
    prompt: "Describe a night train crossing the mountains, in one paragraph.",
  },
];
