/* The boot of one server: leases, claim and fence. See docs/dev/model.md.
 *
 * A message is a variable that stays set, so it is read late, again or never.
 * A process may stall at any step. One that stalls until `at_rest` has crashed.
 * An atomic block is one transaction, or one call to placement. */

#define ATTEMPTS 3 /* Of both schedulers together. */
#ifdef NO_CLAIM_LEASE
#define HOLDS_LEASE true
#define HAS_HOLDER false
#else
#define HOLDS_LEASE (claim_lease == me)
#define HAS_HOLDER scheduling
#endif
#define CHECK_LEASE if :: HOLDS_LEASE :: else -> goto release fi
#define A 1 /* Two nodes, as bits. */
#define B 2
#define REFUSED 4
#define GIVEN_UP (abandoned || mapping == CELL0)
#define ENDED (mapping == CELL0 || vm_state == ERROR)

mtype = { PENDING, CLAIMED, CELL0, CELL1, BUILDING, ACTIVE, ERROR, OPEN, FINISHED, FREE };

bool build_lease, build_request = true; byte claim_lease;      /* API database */
mtype mapping, journal[ATTEMPTS + 1]; byte chosen[ATTEMPTS + 1];
bool abandoned, watched;                                       /* Entries for the sweep */
mtype vm_state, event; bool fenced;                            /* Cell database */
byte allocation;                                               /* Placement */
bool asked; byte reply, build;                                 /* Messages */
byte waiting, scheduling, guests, guest_node; mtype next; bool taken_over, at_rest;

active [2] proctype conductor() provided (!at_rest) {
    byte node;
#ifndef NO_BUILD_LEASE
    atomic { !build_lease -> build_lease = true }              /* Never taken over. */
#endif
    atomic { if :: mapping -> goto release :: else -> asked = true; waiting++ fi }
    atomic { if :: reply -> node = reply :: abandoned = true; node = REFUSED fi;
             waiting--; reply = 0;
             if :: node == REFUSED -> goto bury :: else fi }
    /* Nova takes a server that has no build request for a deleted one. */
    atomic { if :: build_request :: else -> goto free fi }
    atomic { if :: !vm_state -> vm_state = BUILDING :: else -> goto release fi }
    atomic { if :: !mapping -> mapping = CELL1 :: else -> goto free fi }
    atomic { if :: build_request -> build_request = false :: else -> goto free fi }
    atomic { build = node; goto release }
bury:
    atomic { if :: !mapping -> mapping = CELL0 :: else fi }
    atomic { build_request = false; if :: mapping == CELL0 :: else -> goto release fi }
free:
    allocation = 0;
release:
    atomic { build_lease = false; node = 0 }
}

active [2] proctype scheduler() provided (!at_rest) {
    byte me, node, entry, pending[B + 1]; bool mapped;
start: /* The lease may run out at any time, so a copy may always take it over. */
    atomic { asked && claim_lease < ATTEMPTS -> claim_lease++; me = claim_lease;
             taken_over = taken_over || HAS_HOLDER; scheduling++;
             if :: GIVEN_UP -> goto refuse :: else -> mapped = (mapping != 0) fi;
             for (entry : 1 .. ATTEMPTS) {                     /* The newest entry counts. */
                 pending[chosen[entry]] = (journal[entry] == PENDING -> entry : 0) } }
    atomic { node = allocation; entry = pending[node]; pending[A] = 0; pending[B] = 0;
             if :: entry -> goto confirm
                :: !entry && node -> CHECK_LEASE; goto answer
                :: !node && mapped -> goto refuse
                :: else fi }
    atomic { CHECK_LEASE; if :: node = A :: me > 1 -> node = B fi;
             entry = me; chosen[me] = node; journal[me] = PENDING }
    /* Placement knows no lease. It refuses a consumer that exists. */
    atomic { if :: !allocation -> allocation = allocation | node :: else -> node = 0; goto remove fi }
confirm:
    atomic { if :: !GIVEN_UP
                :: GIVEN_UP -> goto undo
#ifdef STALLED_UNDO                                            /* It fails by itself: */
                :: goto undo
#else
                :: !taken_over -> allocation = 0; node = REFUSED; goto remove
#endif
             fi }
    atomic { CHECK_LEASE; journal[entry] = (journal[entry] -> CLAIMED : 0); goto answer }
undo:
    atomic { CHECK_LEASE }
    atomic { allocation = 0; node = REFUSED }
remove:
    atomic { journal[entry] = 0; chosen[entry] = 0;
             if :: node :: else -> goto release fi;
refuse:      node = REFUSED;
answer:      if :: waiting -> reply = node :: else fi;
release:     scheduling--; me = 0; node = 0; entry = 0; mapped = false }
    goto start
}

active proctype host() provided (!at_rest) {
    bool refused;
    build;
start: /* event_start: a conductor inserts the event, then reads the mark. */
#ifdef MARK_READ_FIRST
    if :: refused = fenced; event = OPEN :: goto free fi;
#else
    if :: event = OPEN; refused = fenced :: goto free fi;      /* Or the call is lost. */
#endif
    if
    :: atomic { refused -> event = 0 }
    :: atomic { !refused -> vm_state = BUILDING }
       if
       :: atomic { guests++; guest_node = build } vm_state = ACTIVE; event = FINISHED; goto again
       :: vm_state = ERROR; event = FINISHED
       :: event = FINISHED                                     /* It failed to save ERROR. */
       fi
    :: true                                                    /* The reply is lost. */
    fi;
free:
    allocation = 0;
again:
#ifdef REPEATED_BUILD
    atomic { guests == 1 -> goto start }
#else
    atomic { fenced -> goto start }
#endif
}

#ifdef NO_FENCE
#define MARK skip
#else
#define MARK fenced = true
#endif
#define JOURNALLED (journal[1] || journal[2] || journal[3])

inline recover() {                                             /* One step, at any time. */
    if
    :: !watched -> watched = true
    :: watched && !mapping -> mapping = CELL0; next = FREE
    :: watched && mapping == CELL1 && vm_state == BUILDING && event != OPEN ->
       MARK; vm_state = ERROR; next = FREE
    :: ENDED && build_request -> build_request = false
    :: next == FREE -> allocation = 0; next = 0
    /* The sweep */
    :: allocation && ENDED && (abandoned || watched) -> allocation = 0
    :: allocation && mapping == CELL0 && JOURNALLED -> allocation = 0
    :: else -> idle = true
    fi
}

active proctype recoverer() provided (!at_rest) {
    bool idle;
    do :: atomic { recover(); idle = false } od
}

/* In any state, all processes die and all messages are lost. Recovery starts anew. */
active proctype properties() {
    bool idle, one_guest, guest_has_allocation, one_claim, ended_holds_nothing, not_stuck;
    atomic { one_guest = (guests < 2); assert(one_guest);
             guest_has_allocation = (!guests || allocation & guest_node); assert(guest_has_allocation);
             at_rest = true; next = 0;
             d_step { do :: !idle -> recover() :: else -> break od; skip }
             guest_has_allocation = (!guests || allocation & guest_node); assert(guest_has_allocation);
             one_claim = (allocation != (A | B)); assert(one_claim);
             ended_holds_nothing = (!ENDED || !allocation && !guests); assert(ended_holds_nothing);
             not_stuck = (ENDED || vm_state == ACTIVE || event == OPEN); assert(not_stuck) }
}
