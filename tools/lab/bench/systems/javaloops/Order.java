import java.lang.invoke.MethodHandles;
import java.lang.invoke.VarHandle;
import java.math.BigInteger;
import java.nio.ByteOrder;

/** Package traffic's order, which says how it works. */
final class Order {
    private static final VarHandle WORD = MethodHandles.byteArrayViewVarHandle(int[].class, ByteOrder.LITTLE_ENDIAN);
    private static final int UNMIX = 0x0e8b2f51;
    /** A queue's progress fills a cache line. */
    private static final int LAPS = 0, NEXT = 1, STRIDE = 8;

    private final long inverse, shift, messages;
    private final long[] progress;

    Order(Job job) {
        inverse = BigInteger.valueOf(job.words()).modInverse(BigInteger.valueOf(Job.PERIOD)).longValue();
        shift = Job.PERIOD - job.first() % Job.PERIOD;
        messages = job.messages();
        progress = new long[job.queues() * STRIDE];
    }

    /** Takes the next body of a queue, which begins at from. */
    void add(int queue, byte[] body, int from) {
        int word = (int) WORD.get(body, from), at = queue * STRIDE;
        long number = (Integer.toUnsignedLong((word ^ word >>> 16) * UNMIX) * inverse + shift) % Job.PERIOD;
        if (number < progress[at + NEXT]) {
            progress[at + LAPS]++;
        }
        progress[at + NEXT] = number + 1;
    }

    int disordered() {
        int count = 0;
        for (int at = 0; at < progress.length; at += STRIDE) {
            if (progress[at + LAPS] * Job.PERIOD + progress[at + NEXT] > messages) {
                count++;
            }
        }
        return count;
    }
}
