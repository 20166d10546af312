/* The messengers of this process, which every wait serves, and the one lock for them all. */
#pragma once

#include "messenger.h"

/* One lock, since a network library may take one call at a time. Its holder may take it again. */
void links_lock(void);
bool links_try_lock(void);
void links_unlock(void);

/* With the lock. A messenger is unlisted before it stops, which says whether it was listed. */
void list_messenger(Messenger *messenger, bool has_thread);
bool unlist_messenger(Messenger *messenger);

extern _Atomic int listed_messengers, threaded_messengers;

/* One poll of a messenger, or of each, unless another thread is at it. Whether anything moved. */
bool poll_messenger(Messenger *messenger);
bool poll_messengers(void);
/* The same for the background thread. */
bool poll_in_background(void);
/* For calls that had no need to wait, one in so many of which serves the peers. */
void poll_now_and_then(void);

/* Whether the application has polled since this was last asked. */
bool application_has_polled(void);
/* How long a wait, and the background thread, may sleep. Nothing wakes them for a message. */
double pause_between_polls(void);
double pause_in_background(void);
