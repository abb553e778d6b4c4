"""Parses Snowplow's enriched events, which are lines of tab-separated values with no header and no quoting."""

import re
from typing import Any

import orjson

from streamer.formats.errors import NOT_JSON, WRONG_TYPE, InvalidValueError

PRESET = "snowplow"
_COLUMN_NAMES_TEXT = """
app_id platform etl_tstamp collector_tstamp dvce_created_tstamp event event_id txn_id name_tracker v_tracker v_collector
v_etl user_id user_ipaddress user_fingerprint domain_userid domain_sessionidx network_userid geo_country geo_region
geo_city geo_zipcode geo_latitude geo_longitude geo_region_name ip_isp ip_organization ip_domain ip_netspeed page_url
page_title page_referrer page_urlscheme page_urlhost page_urlport page_urlpath page_urlquery page_urlfragment
refr_urlscheme refr_urlhost refr_urlport refr_urlpath refr_urlquery refr_urlfragment refr_medium refr_source refr_term
mkt_medium mkt_source mkt_term mkt_content mkt_campaign contexts se_category se_action se_label se_property se_value
unstruct_event tr_orderid tr_affiliation tr_total tr_tax tr_shipping tr_city tr_state tr_country ti_orderid ti_sku
ti_name ti_category ti_price ti_quantity pp_xoffset_min pp_xoffset_max pp_yoffset_min pp_yoffset_max useragent br_name
br_family br_version br_type br_renderengine br_lang br_features_pdf br_features_flash br_features_java
br_features_director br_features_quicktime br_features_realplayer br_features_windowsmedia br_features_gears
br_features_silverlight br_cookies br_colordepth br_viewwidth br_viewheight os_name os_family os_manufacturer
os_timezone dvce_type dvce_ismobile dvce_screenwidth dvce_screenheight doc_charset doc_width doc_height tr_currency
tr_total_base tr_tax_base tr_shipping_base ti_currency ti_price_base base_currency geo_timezone mkt_clickid mkt_network
etl_tags dvce_sent_tstamp refr_domain_userid refr_device_tstamp derived_contexts domain_sessionid derived_tstamp
event_vendor event_name event_format event_version event_fingerprint true_tstamp
"""
COLUMNS = _COLUMN_NAMES_TEXT.split()
_TIMESTAMP_COLUMNS = [name for name in COLUMNS if name.endswith("_tstamp")]


def is_enriched_tsv(head: str) -> bool:
    """Returns whether a file that starts with `head` has enriched events."""
    cells = head.partition("\n")[0].split("\t")
    return len(cells) == len(COLUMNS) and bool(re.match(r"\d{4}-", cells[COLUMNS.index("collector_tstamp")]))


def parse_event(message: bytes | str) -> Any:
    """Returns the non-empty fields by name. A message that a Snowplow SDK has converted to JSON is parsed as JSON."""
    if message.lstrip()[:1] in ("{", b"{"):
        return orjson.loads(message)
    text = message if isinstance(message, str) else message.decode(errors="surrogateescape")
    cells = text.rstrip("\r\n").split("\t")
    if len(cells) != len(COLUMNS):
        reason = WRONG_TYPE if len(cells) > 1 else NOT_JSON
        raise InvalidValueError(
            reason, f"the message is neither JSON nor Snowplow's {len(COLUMNS)} tab-separated values"
        )
    event = {name: cell for name, cell in zip(COLUMNS, cells, strict=True) if cell}
    # Snowplow writes UTC with no zone designator, so one is added to keep `input_timezone` from applying.
    return event | {
        name: event[name].replace(" ", "T").removesuffix("Z") + "Z" for name in _TIMESTAMP_COLUMNS if name in event
    }
