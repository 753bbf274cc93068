import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HexFormat;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.function.ToLongFunction;
import java.util.zip.CRC32C;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.PullCallback;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.PullStatus;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/**
 * Package traffic's Loops, with the same bodies, keys and tallies. Each returns "MESSAGES NANOSECONDS TALLY",
 * and relay also how late its pacer was and the latencies.
 * The pull consumer is deprecated, but it is the layer that the others are built on.
 */
@SuppressWarnings("deprecation")
final class Loops {
    private static final int MAX_SIZE = 4096, STAMP_SIZE = 8;
    private static final int BATCH_BYTES = 256 << 10, BUFFER_BYTES = 32 << 20, PULL_MESSAGES = 8192, CLAIM = 256;
    private static final int PATIENCE_MS = 30_000;

    record Job(String topic, int queues, long first, long messages, int size, boolean keyed, long capNanos) {
        static Job read(Scanner in) {
            return new Job(in.next(), in.nextInt(), in.nextLong(), in.nextLong(), in.nextInt(), in.nextBoolean(), in.nextLong());
        }

        boolean over(long start) {
            return capNanos > 0 && System.nanoTime() - start > capNanos;
        }
    }

    private final ExecutorService threads = Executors.newCachedThreadPool();
    private final DefaultMQProducer producer = new DefaultMQProducer("bench");
    private final DefaultMQPullConsumer consumer = new DefaultMQPullConsumer("bench");
    private final String brokerName;
    private final byte[] noise;

    Loops(String nameServer, String brokerName, byte[] noise) throws Exception {
        this.brokerName = brokerName;
        this.noise = noise;
        producer.setNamesrvAddr(nameServer);
        producer.setSendMsgTimeout(PATIENCE_MS);
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        producer.setRetryTimesWhenSendFailed(0);
        producer.setRetryTimesWhenSendAsyncFailed(0);
        // This gathers single messages, for the shortest time that it can. It leaves explicit batches alone.
        producer.setAutoBatch(Boolean.getBoolean("bench.gather"));
        producer.batchMaxDelayMs(1);
        producer.start();
        consumer.setNamesrvAddr(nameServer);
        consumer.start();
    }

    void findRoutes(String topic) throws Exception {
        producer.fetchPublishMessageQueues(topic);
        consumer.fetchSubscribeMessageQueues(topic);
    }

    /** Builds batches on every core, since the client encodes a batch on the thread that sends it. */
    String send(Job job) throws Exception {
        int senders = Runtime.getRuntime().availableProcessors();
        int batchSize = Math.max(Math.min(BATCH_BYTES, BUFFER_BYTES / senders / job.queues) / job.size, 1);
        Window window = new Window(16);
        AtomicLong taken = new AtomicLong(), turn = new AtomicLong();
        long start = System.nanoTime();
        inParallel(senders, () -> {
            List<List<Message>> batches = new ArrayList<>();
            for (int queue = 0; queue < job.queues; queue++) {
                batches.add(new ArrayList<>());
            }
            int queue = (int) (turn.getAndIncrement() % job.queues);
            for (long from; !job.over(start) && (from = taken.getAndAdd(CLAIM)) < job.messages; ) {
                for (long i = from; i < Math.min(from + CLAIM, job.messages); i++) {
                    Message m = new Message(job.topic, body(job, i, 0));
                    if (job.keyed) {
                        m.setKeys(HexFormat.of().toHexDigits(job.first + i, 12));
                        queue = Math.floorMod(m.getKeys().hashCode() * 0x9e3779b1 >> 8, job.queues);
                    }
                    batches.get(queue).add(m);
                    if (batches.get(queue).size() == batchSize) {
                        producer.send(batches.set(queue, new ArrayList<>()), queue(job, queue), window.enter());
                        queue = (int) (turn.getAndIncrement() % job.queues);
                    }
                }
            }
            for (queue = 0; queue < job.queues; queue++) {
                if (!batches.get(queue).isEmpty()) {
                    producer.send(batches.get(queue), queue(job, queue), window.enter());
                }
            }
            return null;
        });
        window.drain();
        return outcome(Math.min(taken.get(), job.messages), start, 0);
    }

    String call(Job job, int callers) throws Exception {
        AtomicLong taken = new AtomicLong();
        long start = System.nanoTime();
        inParallel(callers, () -> {
            for (long i; !job.over(start) && (i = taken.getAndIncrement()) < job.messages; ) {
                requireStored(producer.send(new Message(job.topic, body(job, i, 0))));
            }
            return null;
        });
        return outcome(Math.min(taken.get(), job.messages), start, 0);
    }

    String consume(Job job) throws Exception {
        long start = System.nanoTime();
        long tally = new Reading(job, m -> tally(m, 0)).await();
        return outcome(count(tally), start, tally);
    }

    String relay(Job job, long interval) throws Exception {
        long[] latencies = new long[(int) job.messages], late = new long[(int) job.messages];
        Window window = new Window(1 << 16);
        long start = System.nanoTime();
        Reading reading = new Reading(job, m -> {
            int i = Math.toIntExact(stamp(m.getBody()).getLong());
            latencies[i] = System.nanoTime() - start - i * interval;
            return tally(m, STAMP_SIZE);
        });
        setTimerSlack(1);
        for (long i = 0; i < job.messages; i++) {
            byte[] body = body(job, i, STAMP_SIZE);
            stamp(body).putLong(i);
            for (long wait; (wait = start + i * interval - System.nanoTime()) > 0; ) {
                LockSupport.parkNanos(wait);
            }
            late[(int) i] = System.nanoTime() - start - i * interval;
            producer.send(new Message(job.topic, body), window.enter());
        }
        setTimerSlack(0);
        window.drain();
        long tally = reading.await();
        StringBuilder reply = new StringBuilder(outcome(count(tally), start, tally));
        Arrays.sort(late);
        reply.append(' ').append(late[late.length / 2]);
        Arrays.stream(latencies).forEach(latency -> reply.append(' ').append(latency));
        return reply.toString();
    }

    /** Linux lets this thread oversleep by 50 microseconds, which it does not add to Go's pacer. Zero restores that. */
    private static void setTimerSlack(long nanoseconds) throws Exception {
        Path thread = Path.of("/proc/thread-self").toRealPath().getFileName();
        Files.writeString(Path.of("/proc").resolve(thread).resolve("timerslack_ns"), Long.toString(nanoseconds));
    }

    /** Bounds the sends that have no result yet, and keeps a failure. */
    private static final class Window implements SendCallback {
        private final int size;
        private final Semaphore room;
        private volatile Throwable failure;

        Window(int size) {
            this.size = size;
            room = new Semaphore(size);
        }

        SendCallback enter() throws Exception {
            take(1);
            return this;
        }

        void drain() throws Exception {
            take(size);
        }

        private void take(int places) throws Exception {
            if (!room.tryAcquire(places, 2 * PATIENCE_MS, TimeUnit.MILLISECONDS)) {
                throw new TimeoutException("sends have no result");
            }
            if (failure != null) {
                throw new Exception(failure);
            }
        }

        @Override
        public void onSuccess(SendResult result) {
            try {
                requireStored(result);
                room.release();
            } catch (IllegalStateException e) {
                onException(e);
            }
        }

        @Override
        public void onException(Throwable e) {
            failure = e;
            room.release();
        }
    }

    /** Keeps a pull open on every queue, until it has tallied as many messages as its job has. */
    private final class Reading {
        private final Job job;
        private final ToLongFunction<MessageExt> deliver;
        private final AtomicLong tally = new AtomicLong();
        private final CompletableFuture<Long> done = new CompletableFuture<>();

        Reading(Job job, ToLongFunction<MessageExt> deliver) {
            this.job = job;
            this.deliver = deliver;
            for (int queue = 0; queue < job.queues; queue++) {
                pull(queue(job, queue), 0);
            }
        }

        private void pull(MessageQueue queue, long offset) {
            if (done.isDone()) {
                return;
            }
            try {
                consumer.pullBlockIfNotFound(queue, "*", offset, PULL_MESSAGES, new PullCallback() {
                    @Override
                    public void onSuccess(PullResult result) {
                        pull(queue, result.getNextBeginOffset());
                        if (result.getPullStatus() == PullStatus.FOUND
                            && count(tally.addAndGet(result.getMsgFoundList().stream().mapToLong(deliver).sum())) >= job.messages) {
                            done.complete(tally.get());
                        }
                    }

                    @Override
                    public void onException(Throwable e) {
                        done.completeExceptionally(e);
                    }
                });
            } catch (Exception e) {
                done.completeExceptionally(e);
            }
        }

        /** Returns the tally, which is short if nothing came for a while. */
        long await() throws Exception {
            while (true) {
                long before = tally.get();
                try {
                    return done.get(PATIENCE_MS, TimeUnit.MILLISECONDS);
                } catch (TimeoutException e) {
                    if (tally.get() == before) {
                        done.complete(before);
                    }
                }
            }
        }
    }

    /** The client reports a missed flush or a missed replica as a result, not as an exception. */
    private static void requireStored(SendResult result) {
        if (result.getSendStatus() != SendStatus.SEND_OK) {
            throw new IllegalStateException("a send ended in " + result.getSendStatus());
        }
    }

    private void inParallel(int count, Callable<Void> task) throws Exception {
        for (var result : threads.invokeAll(Collections.nCopies(count, task))) {
            result.get();
        }
    }

    private MessageQueue queue(Job job, int queue) {
        return new MessageQueue(job.topic, brokerName, queue);
    }

    private byte[] body(Job job, long i, int room) {
        byte[] body = new byte[room + job.size];
        System.arraycopy(noise, (int) ((job.first + i) * job.size % (noise.length - MAX_SIZE)), body, room, job.size);
        return body;
    }

    private static ByteBuffer stamp(byte[] body) {
        return ByteBuffer.wrap(body).order(ByteOrder.LITTLE_ENDIAN);
    }

    private static long tally(MessageExt m, int skip) {
        CRC32C sum = new CRC32C();
        sum.update(m.getBody(), skip, m.getBody().length - skip);
        if (m.getKeys() != null) {
            sum.update(m.getKeys().getBytes(StandardCharsets.ISO_8859_1));
        }
        return sum.getValue() << 32 | 1;
    }

    private static long count(long tally) {
        return tally & 0xffffffffL;
    }

    private static String outcome(long messages, long start, long tally) {
        return messages + " " + (System.nanoTime() - start) + " " + tally;
    }
}
