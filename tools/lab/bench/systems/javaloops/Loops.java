import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/**
 * Package traffic's Loops. Each returns "MESSAGES NANOSECONDS TALLY DISORDERED", and relay also how late its pacer
 * was and the latencies.
 */
final class Loops {
    private static final int STAMP_SIZE = 8;
    /** How many messages of a burst a lane takes at a time. */
    private static final int CLAIM = 256;

    private final ExecutorService threads = Executors.newCachedThreadPool();
    private final Client client;

    Loops(Client client) {
        this.client = client;
    }

    String send(Job job) throws Exception {
        try (Client.Producer producer = client.producer(job)) {
            AtomicLong taken = new AtomicLong();
            long start = System.nanoTime();
            inParallel(producer.lanes(), () -> {
                Client.Lane lane = producer.lane();
                for (long from; !job.over(start) && (from = taken.getAndAdd(CLAIM)) < job.messages(); ) {
                    put(job, lane, from, Math.min(from + CLAIM, job.messages()));
                }
                lane.flush();
                return null;
            });
            producer.drain();
            return sent(Math.min(taken.get(), job.messages()), start);
        }
    }

    private static void put(Job job, Client.Lane lane, long from, long to) throws Exception {
        for (long i = from; i < to; i++) {
            lane.put(job.key(i), job.body(i, 0));
        }
    }

    String call(Job job, int callers) throws Exception {
        try (Client.Producer producer = client.producer(job)) {
            AtomicLong taken = new AtomicLong();
            long start = System.nanoTime();
            inParallel(callers, () -> {
                for (long i; !job.over(start) && (i = taken.getAndIncrement()) < job.messages(); ) {
                    producer.call(job.body(i, 0));
                }
                return null;
            });
            return sent(Math.min(taken.get(), job.messages()), start);
        }
    }

    String consume(Job job) throws Exception {
        Reading reading = new Reading(job, body -> 0);
        long start = System.nanoTime();
        try (AutoCloseable reader = client.read(job, reading)) {
            return awaitAll(reading, start);
        }
    }

    String relay(Job job, long interval) throws Exception {
        long[] latencies = new long[(int) job.messages()], late = new long[(int) job.messages()];
        AtomicLong start = new AtomicLong();
        Reading reading = new Reading(job, body -> {
            int i = Math.toIntExact(stamp(body).getLong());
            latencies[i] = System.nanoTime() - start.get() - i * interval;
            return STAMP_SIZE;
        });
        StringBuilder reply = new StringBuilder();
        try (Client.Producer producer = client.producer(job); AutoCloseable reader = client.read(job, reading)) {
            Client.Lane lane = producer.lane();
            setTimerSlack(1);
            start.set(System.nanoTime());
            for (int i = 0; i < late.length; i++) {
                byte[] body = job.body(i, STAMP_SIZE);
                stamp(body).putLong(i);
                long due = start.get() + i * interval;
                for (long wait; (wait = due - System.nanoTime()) > 0; ) {
                    LockSupport.parkNanos(wait);
                }
                late[i] = System.nanoTime() - due;
                lane.put(null, body);
            }
            setTimerSlack(0);
            producer.drain();
            reply.append(awaitAll(reading, start.get()));
        }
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

    private void inParallel(int count, Callable<Void> task) throws Exception {
        for (var result : threads.invokeAll(Collections.nCopies(count, task))) {
            result.get();
        }
    }

    private static ByteBuffer stamp(byte[] body) {
        return ByteBuffer.wrap(body).order(ByteOrder.LITTLE_ENDIAN);
    }

    private static String sent(long messages, long start) {
        return messages + " " + (System.nanoTime() - start) + " 0 0";
    }

    private String awaitAll(Reading reading, long start) throws Exception {
        long tally = reading.await(), elapsed = System.nanoTime() - start;
        return Reading.count(tally) + " " + elapsed + " " + tally + " " + (client.ordered() ? reading.order.disordered() : 0);
    }
}
