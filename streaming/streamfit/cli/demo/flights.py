"""The bundled flights as the two streams in which they would really come."""

from __future__ import annotations

from importlib.resources import files

import pandas as pd

_NEW_YORK = "America/New_York"
_ZONES = {
    "America/Chicago": "AUS BHM BNA DFW DSM HOU IAH MCI MDW MEM MKE MSN MSP MSY OKC OMA ORD SAT STL TUL XNA",
    "America/Denver": "ABQ BZN DEN EGE HDN JAC MTJ SLC",
    "America/Phoenix": "PHX",
    "America/Los_Angeles": "BUR LAS LAX LGB OAK PDX PSP SAN SEA SFO SJC SMF SNA",
    "America/Anchorage": "ANC",
    "Pacific/Honolulu": "HNL",
    "America/Puerto_Rico": "BQN PSE SJU STT",
}
"""Of the destinations that do not keep New York's time."""


def departures_and_arrivals() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each in the order of its `time`, in UTC. A flight that was cancelled or diverted has no arrival."""
    with (files("streamfit.cli.demo") / "flights2013.csv.gz").open("rb") as file:
        flights = pd.read_csv(file, compression="gzip").rename_axis("flight").reset_index()
    days = pd.to_datetime(flights[["month", "day"]].assign(year=2013))
    departs = _in_utc(days, flights.sched_dep_time, _NEW_YORK)
    days += pd.to_timedelta((flights.sched_arr_time < flights.sched_dep_time).astype(int), unit="D")
    zones = flights.dest.map({dest: zone for zone, own in _ZONES.items() for dest in own.split()}).fillna(_NEW_YORK)
    due = pd.concat(_in_utc(days[own.index], own, str(zone)) for zone, own in flights.sched_arr_time.groupby(zones))
    landed = flights[["flight", "arr_delay"]].assign(time=due + pd.to_timedelta(flights.arr_delay, unit="min"))
    departures = flights.drop(columns="arr_delay").assign(time=departs)
    return departures.sort_values("time", kind="stable"), landed.dropna().astype({"arr_delay": int}).sort_values(
        "time", kind="stable"
    )


def _in_utc(days: pd.Series, clock: pd.Series, zone: str) -> pd.Series:
    """`clock` has local times such as 515 for a quarter past five."""
    local = days + pd.to_timedelta(clock // 100 * 60 + clock % 100, unit="min")
    return local.dt.tz_localize(zone, ambiguous=False, nonexistent="shift_forward").dt.tz_convert("UTC")
