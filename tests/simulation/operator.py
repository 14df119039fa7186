"""Stands in for the commands that fence the driver off and make one commit of their own."""

from tests.simulation.clock import Process
from tests.simulation.invariants import require_prefix


class Operator(Process):
    name = "op"

    def __init__(self, world):
        super().__init__(world.clock)
        self._world, self._store = world, world.store

    def start(self, command):
        if command != "replay" or self._world.scenario.is_replayable:
            self.resume(self._run(command))

    def _run(self, command):
        world = self._world
        token, head = world.claim_token(), self._store.commits[-1]
        world.maybe_crash(self, "operator's commit")
        yield world.pause()
        if token == self._store.token:
            changed = {
                "promote offline": head._replace(promotions=head.promotions + 1),
                "migrate": head._replace(migrations=head.migrations + 1),
            }.get(command) or self._rewound(head)
            require_prefix(world.scenario, changed)
            world.commit(changed._replace(sequence=head.sequence + 1))
        yield world.pause()
        self.has_crashed = True
        world.supervise()

    def _rewound(self, head):
        random, world = self._world.random, self._world
        target = random.choice([each for each in self._store.commits if each.next_batch <= head.next_batch])
        world.replayed_until = max(world.replayed_until, head.next_batch)
        excluded = {number for number in range(target.next_batch, head.next_batch) if random.random() < 0.3}
        return target._replace(excluded=target.excluded | excluded)
