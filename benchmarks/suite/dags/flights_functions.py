"""The Python functions of the flights flow, which every contender shares."""

from datetime import datetime
from math import atan, atan2, cos, hypot, radians, sin, tan
from zoneinfo import ZoneInfo

EQUATOR_KM, FLATTENING = 6378.137, 1 / 298.257223563
POLE_KM = EQUATOR_KM * (1 - FLATTENING)


def geodesic_km(from_lat: float, from_lon: float, lat: float, lon: float) -> float:
    """Between two different points on the WGS 84 ellipsoid, by Vincenty's inverse method."""
    u1, u2 = (atan((1 - FLATTENING) * tan(radians(degrees))) for degrees in (from_lat, lat))
    sin1, cos1, sin2, cos2 = sin(u1), cos(u1), sin(u2), cos(u2)
    turn = apart = radians(lon - from_lon)
    for _ in range(100):
        sin_arc = hypot(cos2 * sin(turn), cos1 * sin2 - sin1 * cos2 * cos(turn))
        cos_arc = sin1 * sin2 + cos1 * cos2 * cos(turn)
        arc = atan2(sin_arc, cos_arc)
        sin_azimuth = cos1 * cos2 * sin(turn) / sin_arc
        cos2_azimuth = 1 - sin_azimuth**2
        middle = cos_arc - 2 * sin1 * sin2 / cos2_azimuth
        c = FLATTENING / 16 * cos2_azimuth * (4 + FLATTENING * (4 - 3 * cos2_azimuth))
        along = arc + c * sin_arc * (middle + c * cos_arc * (2 * middle**2 - 1))
        before, turn = turn, apart + (1 - c) * FLATTENING * sin_azimuth * along
        if abs(turn - before) < 1e-12:
            break
    u = cos2_azimuth * (EQUATOR_KM**2 / POLE_KM**2 - 1)
    a = 1 + u / 16384 * (4096 + u * (-768 + u * (320 - 175 * u)))
    b = u / 1024 * (256 + u * (-128 + u * (74 - 47 * u)))
    last = b / 6 * middle * (4 * sin_arc**2 - 3) * (4 * middle**2 - 3)
    excess = b * sin_arc * (middle + b / 4 * (cos_arc * (2 * middle**2 - 1) - last))
    return POLE_KM * a * (arc - excess)


def local_hour(landed_at: datetime, tzone: str) -> int:
    return landed_at.astimezone(ZoneInfo(tzone)).hour
