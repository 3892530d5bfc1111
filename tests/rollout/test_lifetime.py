"""A `Lifetime` shares its event loop with other episodes."""

import asyncio
from contextlib import suppress

from rollwright.rollout.attempt import Lifetime


def test_an_agent_that_retries_a_refused_call_lets_its_neighbours_run():
    async def main():
        lifetime, rounds = Lifetime(60), []

        async def answered():
            with lifetime.paused():
                await asyncio.sleep(0)

        async def refused():
            raise ValueError

        async def agent():
            await lifetime.call(answered)
            for number in range(5):
                asyncio.get_running_loop().call_soon(rounds.append, number)
                with suppress(ValueError):
                    await lifetime.call(refused)
            return list(rounds)

        return await lifetime.start(agent())

    assert asyncio.run(main()) == [0, 1, 2, 3, 4]
