/* The engine's names for what a network backend supplies. */
#pragma once

#include "../../../include/rmacore_link.h"

typedef rmacore_link Link;
typedef rmacore_link_request LinkRequest;
typedef rmacore_link_channel LinkChannel;

#define CHANNEL_MESSAGES RMACORE_LINK_MESSAGES
#define CHANNEL_PAYLOADS RMACORE_LINK_PAYLOADS
#define CHANNEL_REPLIES RMACORE_LINK_REPLIES
