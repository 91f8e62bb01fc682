"""A source and a sink that remember how they were used."""

from support import topology

import tellask


class Rows:
    """A source of the numbers below `count`, with a cursor on each multiple of `every`."""

    def __init__(self, count, every=0):
        self.count, self.every = count, every
        self.given = []

    def plain(self, ctx, input):
        start = ctx.cursor + 1 if self.every and ctx.cursor is not None else 0
        for number in range(start, self.count):
            self.given.append(number)
            yield tellask.Item(number, cursor=number) if self.every and not number % self.every else number

    async def coroutine(self, ctx, input):
        for item in self.plain(ctx, input):
            yield item


class Results:
    def __init__(self):
        self.calls = []

    def plain(self, ctx, result):
        self.calls.append((ctx.idempotency_key, ctx.index, result))

    async def coroutine(self, ctx, result):
        self.plain(ctx, result)

    @property
    def once(self):
        """The results as a sink that obeys the keys would keep them."""
        kept = {}
        for key, index, result in self.calls:
            assert kept.setdefault(key, (index, result)) == (index, result)
        return list(kept.values())


def streaming(work, rows, results, *, state=None, limits=None, agents=None, form="coroutine", **keys):
    source, sink = getattr(rows, form, rows), getattr(results, form, results)
    main = tellask.Map(agent="work", source=source, sink=sink, **keys)
    return topology(state, limits, main=main, work=work, **agents or {})
