// The broker's service for clients. Only a group's leader serves it, except Status and ForceRecover.
// Times are Unix milliseconds. A `cluster_id` other than the broker's gets WrongCluster.
namespace go wire

include "common.thrift"

struct OpenProducerRequest {
    1: i32 cluster_id
    // What the producer calls itself, for the traces of its messages. The first 128 bytes count.
    2: optional string name
}

// A producer's session with one broker group.
struct ProducerSession {
    1: i64 producer
}

struct SendRequest {
    1: i32 cluster_id
    // Envelopes, end to end (docs/format/batch.md). They become one Raft entry as they are.
    2: binary envelopes
    // A random name for this request, which a later one can give in `after`. Zero means none.
    3: i64 token
    // The requests, 32 at most, that carry earlier batches of this one's queues and are still in flight. They
    // travel on other connections, so the leader waits a while for them before it goes on.
    4: optional list<i64> after
}

// Where a batch went. A repeat of a batch that its producer has in flight gets the first result again.
struct SendOutcome {
    1: optional common.Failure failure
    // Offset and ordinal of the first message.
    2: i64 offset
    3: i64 ordinal
    4: i64 epoch
    5: i64 time
}

struct SendResponse {
    // One for each envelope.
    1: list<SendOutcome> results
    // How many batches the producer may have in flight for a queue. Zero means one.
    2: i32 window
}

// A place in a queue.
struct Cursor {
    1: i64 topic_id
    2: i32 queue
    // The next offset to read. A negative one means the first retained, and no gap is reported.
    3: i64 offset
    // The epoch of the message before `offset`, as a pull gave it; zero if unknown. Offsets are used
    // again after a group loses its tail, and this tells the broker whether the reader is affected.
    4: i64 epoch
    // Empty for the queue itself. Otherwise a side queue with its own offsets, such as a consumer
    // group's retries.
    5: string lane
}

// Both parts must match. An empty part matches everything.
struct Filter {
    1: list<string> tags
    2: string sql
}

struct TopicFilter {
    1: i64 topic_id
    2: Filter filter
}

struct TopicVersion {
    1: i64 topic_id
    2: i64 version
}

struct PullRequest {
    1: i32 cluster_id
    // Served in this order until the reply is full, so a fair reader rotates them.
    2: list<Cursor> cursors
    // A soft limit: one batch is returned whatever its size. Zero means 1 MiB; 8 MiB at most.
    3: i32 max_bytes
    // How long to wait for news, 30 s at most.
    4: i32 wait_ms
    // Lanes are not filtered.
    5: list<TopicFilter> filters
    // The wait also ends when one of these topics has a later version. 1,024 at most.
    6: optional list<TopicVersion> watched
    // Asks the broker to keep the cursors, filters and watched topics as a session (docs/format/pull.md).
    // If it does, it answers without a wait. `session` is then one that the reader has given up, or zero.
    7: bool open
    // Without `open`, the session that this pull continues, from where the turn before it ends. Turns count
    // from 1. `cursors` are added to the session's, and `filters` and `watched` are ignored.
    8: i64 session
    9: i64 turn
    // Indexes of the session's cursors that are left out from this turn on, and that are read again.
    10: optional list<i32> paused
    11: optional list<i32> resumed
    // This pull takes no turn and reads nothing. Those up to `turn` are answered without a wait.
    12: bool hurry
}

// A batch as its producer encoded it, or the messages picked from one.
struct StoredBatch {
    // Offset and ordinal of the first message of the batch as stored. It may lie before the cursor.
    1: i64 offset
    2: i64 ordinal
    // The Raft term in which it was stored.
    3: i64 epoch
    // When it was stored.
    4: i64 time
    5: binary data
    // If set, `data` holds only some of the stored messages, and this is the index that each had.
    6: optional list<i32> picks
}

enum GapCause {
    // Retention deleted [first, end) before the reader came to it.
    Expired = 1
    // The group lost [first, end), which the reader has passed. Those offsets now hold other messages.
    Lost = 2
}

struct Gap {
    1: GapCause cause
    2: i64 first
    3: i64 end
}

struct Pulled {
    // An index into the request's cursors, or its session's.
    1: i32 cursor
    2: optional common.Failure failure
    // If set, reading went on from the gap's end (Expired) or its first offset (Lost).
    3: optional Gap gap
    4: list<StoredBatch> batches
    // How far the broker scanned: the next cursor.
    5: i64 next_offset
    6: i64 next_epoch
    // The queue's end.
    7: i64 end
    // The cursor's offset before this reply. A reader in a session checks it against its own.
    8: i64 from_offset
}

struct PullResponse {
    // Only the cursors with news.
    1: list<Pulled> queues
    // The watched topics that have a later version, with that version.
    2: optional list<TopicVersion> changed
    // The session that the pull opened or continued. If a pull that continues one gets zero, that is over.
    3: i64 session
}

struct QueueRangesRequest {
    1: i32 cluster_id
    2: i64 topic_id
    3: optional i64 time
}

struct QueueRange {
    1: i32 queue
    // Retained offsets are [start, end).
    2: i64 start
    3: i64 end
    // The epoch of a cursor at `end`.
    4: i64 end_epoch
    // The first offset stored at or after the request's time, else `end`.
    5: i64 at_time
    // The queue still has its very first message in the commit log.
    6: bool young
}

struct QueueRangesResponse {
    // The topic's queues on this broker group.
    1: list<QueueRange> queues
    // When this leader last took a send from a producer that chooses queues without a layout epoch, and
    // whose order a change of layout therefore does not keep. Zero if it has not.
    2: i64 last_direct_send
    // The time that the broker group goes by.
    3: i64 now
}

struct TopicTotalsRequest {
    1: i32 cluster_id
}

// Sums over a topic's queues on this broker group, of which offsets [start, end) are retained.
struct TopicTotal {
    1: i64 topic_id
    2: i64 start
    3: i64 end
}

struct TopicTotalsResponse {
    // Only the topics that have had a message here.
    1: list<TopicTotal> topics
}

struct FindRequest {
    1: i32 cluster_id
    2: i64 topic_id
    // A key or look-up key. Empty: every message in the time range.
    3: string key
    // Both inclusive. A zero `until` has no end.
    4: i64 since
    5: i64 until
    // From 1 to 10,000.
    6: i32 limit
}

struct FindByIDRequest {
    1: i32 cluster_id
    2: i64 topic_id
    3: i64 epoch
    4: i64 ordinal
}

struct Found {
    1: i32 queue
    2: StoredBatch batch
}

struct FindResponse {
    // Oldest first.
    1: list<Found> found
    // More messages match than the limit, or 8 MiB, let through.
    2: bool truncated
}

// A place in the order of a search, which is by time stored, then queue, then offset.
struct SearchPlace {
    1: i64 time
    2: i32 queue
    3: i64 offset
}

struct SearchHeader {
    1: string name
    2: string value
}

// One step of a search. A message must match every part that is set. The broker keeps nothing between steps.
struct SearchRequest {
    1: i32 cluster_id
    2: i64 topic_id
    // These four are as in FindRequest.
    3: string key
    4: i64 since
    5: i64 until
    6: i32 limit
    7: optional i32 queue
    // Bytes that the body holds.
    8: string contains
    9: optional list<SearchHeader> headers
    10: optional Filter filter
    // From the newest message to the oldest.
    11: bool backward
    // The step begins beyond this place.
    12: optional SearchPlace after
    // The step ends with the batch that brings `scanned_bytes` to this. Zero means the most, 32 MiB.
    13: i64 max_scan
}

struct SearchResponse {
    // The batches are in the search's order. The messages within one are always oldest first.
    1: list<Found> found
    // How far the step came, which is the `after` of the next. Absent if nothing is left.
    2: optional SearchPlace next
    // A message beyond `next` is known to match.
    3: bool more
    // What the step went through. The bytes are counted decompressed.
    4: i64 scanned_messages
    5: i64 scanned_bytes
    // The messages beyond `next`. A search by key does not count them.
    6: i64 unscanned
    // The time that the broker group went by when the step began.
    7: i64 now
}

struct CreateTopicRequest {
    1: string name
    // Zero means the default, 8.
    2: i32 queues
    // The broker groups to spread the queues over; at least one.
    3: list<string> groups
    // Made by a send: refused unless the broker allows it, and an existing topic is no error.
    4: bool auto
    // Random. A repeat of a request whose outcome was unknown then gets the first result.
    5: i64 token
    // The topic that is to migrate into this one.
    6: optional common.TopicLink origin
    // Not with `auto`. From feature version 2.
    7: optional common.Retention retention
}

// Changes the parts of a topic's retention that are set. A zero puts the default back.
struct SetRetentionRequest {
    1: string name
    2: i64 id
    // Either of these two replaces both.
    3: optional i64 age_ms
    4: optional bool forever
    5: optional i64 max_bytes
    6: optional bool drop_unread
    // If set, the change is refused unless the topic has this retention, or has what the change makes of it.
    7: optional common.Retention expected
}

struct DeleteTopicRequest {
    1: string name
    // The generation to delete, so that a repeat cannot delete a successor.
    2: i64 id
}

struct ChangeLayoutRequest {
    1: string name
    2: i64 id
    3: common.ChangeKind kind
    // How many queues take writes afterwards. For a move, zero means as many as now.
    4: i32 queues
    // The broker groups for the new queues; at least one.
    5: list<string> groups
    // Random. A repeat of a request then waits for the same change.
    6: i64 token
    // Change nothing, and return the topic with the change that would begin.
    7: bool dry_run
    // For a migration, which takes no queues or groups, and two requests. The first, without a topic id,
    // proposes it. The second, with the topic id and the proposal's epoch, carries it out.
    8: optional common.TopicLink successor
    // If not zero, the change is refused unless the layout has this epoch.
    9: i32 from_epoch
}

// Adds done flags to one end of a topic's migration, or finishes it. Neither is ever taken back.
struct MarkMigrationRequest {
    1: string name
    2: i64 id
    // The cluster at the other end, which picks the topic's successor or its origin.
    3: i32 other_cluster_id
    4: list<string> released
    5: bool finished
    // As in TopicLink.
    6: optional list<string> abandoned
    7: optional bool discard
    // With `finished`, on the new cluster: what was left behind.
    8: optional common.Discard discarded
}

struct TopicRef {
    1: string name
    2: i64 id
}

struct PauseTopicRequest {
    1: string name
    2: i64 id
    3: bool paused
}

struct ForgetQueuesRequest {
    1: string name
    2: i64 id
    // The broker group whose retired queues, and their fences, leave the layout.
    3: string group
    // What the queues held, if an operator gave that up.
    4: optional common.Discard discarded
}

struct MoveHomeRequest {
    1: string group
}

struct SetGroupStateRequest {
    // Broker groups. Those that are lost together are forgotten in one request, so that none is waited for.
    1: list<string> groups
    // Active takes a retirement back.
    2: common.GroupState state
}

struct SetGroupStateResponse {
    // How many topics still have a queue on one of the groups: open, retired or planned.
    1: i32 topics
    // With Forgotten: what keeps the first of those topics from leaving, if anything does.
    2: string waiting
}

struct ForgetMigrationRequest {
    1: string name
    2: i64 id
    // The cluster at the other end, which is lost for good.
    3: i32 other_cluster_id
    // On the new cluster: what its readers are to be told.
    4: optional common.Discard discarded
}

struct TopicChange {
    1: common.Topic topic
    // Hosting groups that had not applied the change in time. They do so when they return.
    2: list<string> pending
}

// Whose quota is meant. Exactly one is set.
struct QuotaRef {
    1: string user
    2: string topic
}

// Changes the rates that are set. A zero lifts that limit.
struct SetQuotaRequest {
    1: QuotaRef target
    2: optional i64 send_rate
    3: optional i64 consume_rate
}

struct QuotaEntry {
    1: QuotaRef target
    2: common.Quota quota
    // The broker that answers has no user of that name.
    3: bool unknown_user
}

struct QuotaList {
    // Users' first, and each kind by name.
    1: list<QuotaEntry> quotas
}

struct MemberStatus {
    1: string node
    2: string address
    3: string peer_address
    4: bool voter
    // These three are known only to the leader.
    5: i64 lag_entries
    6: i64 silent_ms
    7: bool recovering
    // The highest feature version that the replica understands. Zero if it is not known.
    8: i32 highest_feature_version
}

// A broker group of any cluster.
struct GroupAddress {
    1: i32 cluster_id
    2: string group
}

struct BrokerStatus {
    1: string group
    2: string node
    // leader, follower, candidate, recovering or joining.
    3: string role
    4: i64 term
    5: string leader
    6: i64 last_index
    7: i64 applied_index
    8: list<MemberStatus> members
    9: i64 log_bytes
    10: i64 disk_total
    11: i64 disk_free
    // Why a send would be refused now. Absent on a leader that takes writes.
    12: optional common.Failure refusal
    13: i64 catalog_version
    14: i64 heap_bytes
    // Look-ups in the read cache since the broker started.
    15: i64 cache_hits
    16: i64 cache_misses
    // The version of the broker's program.
    17: string version
    // The feature version of the group, the highest that this broker understands, and that of the catalog.
    // A broker that leaves them zero is at version 1.
    18: i32 feature_version
    19: i32 highest_feature_version
    20: i32 catalog_feature_version
    // What an operator must put right. Each is a sentence that says what is wrong and what to do.
    21: list<string> problems
    // Zero until the broker has a catalog.
    30: i32 cluster_id
    // The groups that have yet to answer a shipment of this one.
    31: list<GroupAddress> shipping_to
    // sync if the broker now flushes every entry before it counts as held, else async. Empty if it does not say.
    32: string flush
    // How long the disk will last at its present growth. Zero if it is not filling, and absent if the broker does not say.
    33: optional i64 disk_lasts_ms
    // What the archive takes of this broker's disk, and how many of its objects the broker lacks.
    34: optional i64 archive_bytes
    35: i64 missing_objects
}

struct ReplicaRequest {
    1: string node
    // For AddReplica.
    2: string peer_address
}

service Broker {
    ProducerSession OpenProducer(1: OpenProducerRequest req) throws (1: common.Failure failure)
    common.Empty CloseProducer(1: ProducerSession req) throws (1: common.Failure failure)
    SendResponse Send(1: SendRequest req) throws (1: common.Failure failure)

    PullResponse Pull(1: PullRequest req) throws (1: common.Failure failure)
    QueueRangesResponse QueueRanges(1: QueueRangesRequest req) throws (1: common.Failure failure)
    TopicTotalsResponse TopicTotals(1: TopicTotalsRequest req) throws (1: common.Failure failure)
    FindResponse Find(1: FindRequest req) throws (1: common.Failure failure)
    FindResponse FindByID(1: FindByIDRequest req) throws (1: common.Failure failure)
    SearchResponse Search(1: SearchRequest req) throws (1: common.Failure failure)

    // Only the home group serves these.
    TopicChange CreateTopic(1: CreateTopicRequest req) throws (1: common.Failure failure)
    // The same under another name, so that a home of the first release refuses it instead of ignoring `retention`.
    TopicChange CreateTopicWithRetention(1: CreateTopicRequest req) throws (1: common.Failure failure)
    TopicChange SetRetention(1: SetRetentionRequest req) throws (1: common.Failure failure)
    TopicChange DeleteTopic(1: DeleteTopicRequest req) throws (1: common.Failure failure)
    // Returns once the new layout takes writes. The home finishes or aborts the change without the caller.
    TopicChange ChangeLayout(1: ChangeLayoutRequest req) throws (1: common.Failure failure)
    // Takes back a change that is not yet published.
    TopicChange AbortLayoutChange(1: TopicRef req) throws (1: common.Failure failure)
    TopicChange MarkMigration(1: MarkMigrationRequest req) throws (1: common.Failure failure)
    TopicChange PauseTopic(1: PauseTopicRequest req) throws (1: common.Failure failure)
    // What the queues hold can no longer be read. The caller checks first that every group has drained them.
    TopicChange ForgetQueues(1: ForgetQueuesRequest req) throws (1: common.Failure failure)
    // Hands the home role to another broker group, and returns once that has it.
    common.Empty MoveHome(1: MoveHomeRequest req) throws (1: common.Failure failure)
    // Retires broker groups, takes that back, or forgets them. Safe to repeat. The home empties a forgotten
    // group without the caller.
    SetGroupStateResponse SetGroupState(1: SetGroupStateRequest req) throws (1: common.Failure failure)
    // A topic that has migrated away gets new queues here. One that is migrating in waits no longer.
    TopicChange ForgetMigration(1: ForgetMigrationRequest req) throws (1: common.Failure failure)
    // These two are safe to repeat. SetQuota raises the catalog to feature version 2.
    QuotaEntry SetQuota(1: SetQuotaRequest req) throws (1: common.Failure failure)
    common.Empty DeleteQuota(1: QuotaRef req) throws (1: common.Failure failure)
    QuotaList ListQuotas(1: common.Empty req) throws (1: common.Failure failure)

    BrokerStatus Status(1: common.Empty req) throws (1: common.Failure failure)
    // Returns once the replica has caught up and votes. Safe to repeat.
    common.Empty AddReplica(1: ReplicaRequest req) throws (1: common.Failure failure)
    common.Empty RemoveReplica(1: ReplicaRequest req) throws (1: common.Failure failure)
    // An empty node means the best follower.
    common.Empty TransferLeadership(1: ReplicaRequest req) throws (1: common.Failure failure)
    // Lets this replica vote although it may have lost its tail. Acknowledged messages may be lost.
    common.Empty ForceRecover(1: common.Empty req) throws (1: common.Failure failure)
    // Raises the feature version to the highest that the leader understands. Safe to repeat.
    common.Empty Finalize(1: common.Empty req) throws (1: common.Failure failure)
}
