/* LL128, included by channel.pml. A line's payload and flag land together; nothing is fenced, so
 * lines land in any order. The reader polls a line's flag and then loads the line again. Lines are
 * never cleared, so those that a small call leaves alone keep an old flag. */

typedef FlaggedLine {
  byte flag;
  unsigned payload : 4; /* the step that wrote it */
  bit unread            /* for the checks only */
}
FlaggedLine ll_line[WORDS * LINES];
byte ll_stores[MASKS], ll_polls[MASKS], ll_loads[MASKS];

/* A two-shot call issues both of its steps at once. See SOURCES_READ for what orders them. */
inline ll128_issue(rank, e, n_lines) {
  message_mask(rank, n_lines, false);
  ll_stores[AT(rank, e)] = message;
  ll_polls[AT(rank, e)] = message
}

/* A line of the second shot is the reduction of that same line of the first, so it waits for those
 * loads and for no others. */
#define SAME_LINE(i) ((BIT(0) | BIT(LINES) | BIT(2 * LINES)) << LINE(i))
#define SOURCES_READ(i) !((ll_polls[AT(me, e - 1)] | ll_loads[AT(me, e - 1)]) & SAME_LINE(i))

#define OUTGOING(i) ll_line[SLOT(PEER(i), e, me, LINE(i))]
#define INCOMING(i) ll_line[SLOT(me, e, PEER(i), LINE(i))]

inline ll128_store(i) {
  (ll_stores[AT(me, e)] & BIT(i)) && SOURCES_READ(i) ->
  assert(!OUTGOING(i).unread);
  OUTGOING(i).flag = FLAG(e);
  OUTGOING(i).payload = e;
  OUTGOING(i).unread = 1;
  ll_stores[AT(me, e)] = ll_stores[AT(me, e)] ^ BIT(i)
}

inline ll128_load(i) {
  ll_loads[AT(me, e)] & BIT(i) ->
  assert(INCOMING(i).payload == e);
  INCOMING(i).unread = 0;
  ll_loads[AT(me, e)] = ll_loads[AT(me, e)] ^ BIT(i)
}

inline ll128_poll(i) {
  (ll_polls[AT(me, e)] & BIT(i)) && INCOMING(i).flag == FLAG(e) ->
  ll_polls[AT(me, e)] = ll_polls[AT(me, e)] ^ BIT(i);
  ll_loads[AT(me, e)] = ll_loads[AT(me, e)] | BIT(i);
  if :: !IN_FULL(me, PEER(i)) -> ll128_load(i) :: else fi
}

proctype Ll128Memory(byte me, e)
provided (ll_stores[AT(me, e)] | ll_polls[AT(me, e)] | ll_loads[AT(me, e)]) {
end:
  do
  ANY_BIT(ll128_store)
  ANY_BIT(ll128_poll)
  ANY_BIT(ll128_load)
  od
}
